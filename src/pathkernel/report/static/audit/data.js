// The audit. Rows are numbered from the most doubtful, and every column of `data` is indexed by that number.
const data = JSON.parse(byId("data").textContent);
const everyRow = data.ids.map((_, row) => row);
const rowOfId = new Map(data.ids.map((id, row) => [id, row]));
const collator = new Intl.Collator("en", { numeric: true });

const columnsIn = (role) => data.roles.flatMap((each, column) => (each === role ? [column] : []));
const textColumns = columnsIn("text");
const valueColumns = columnsIn("value");
const otherColumns = columnsIn("other");
const hasPictures = data.sheets.length > 0;

/** For each finding, the group that each of its rows is in. */
const groupsOfRows = data.findings.map(
  ({ groups }) => new Map(groups.flatMap((group) => group.map((row) => [row, group]))),
);

const counted = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;

/** A number needs saying what it counts. A path or a name does not. */
const nameOf = (row) => (/^\d+$/.test(data.ids[row]) ? `${data.idName} ${data.ids[row]}` : data.ids[row]);

/** Strings among `children` become text nodes, so nothing in the data is ever read as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick }, ...children);
