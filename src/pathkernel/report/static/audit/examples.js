// How an example looks: in full, and briefly as evidence for another.
const MOST_OTHER_CELLS = 4;
const sheets = [];

function picture(tile, row) {
  const index = Math.floor(tile / data.sheetColumns ** 2);
  const place = tile % data.sheetColumns ** 2;
  const { url, pitch, sizes } = data.sheets[index];
  const [width, height] = sizes[place];
  const className = Math.max(width, height) <= 64 ? "picture coarse" : "picture";
  const canvas = element("canvas", { width, height, className, role: "img", ariaLabel: nameOf(row) });
  sheets[index] ??= new Promise((resolve) => element("img", { onload: (event) => resolve(event.target), src: url }));
  sheets[index].then((sheet) => {
    const left = (place % data.sheetColumns) * pitch;
    const top = Math.floor(place / data.sheetColumns) * pitch;
    canvas.getContext("2d").drawImage(sheet, -left, -top);
  });
  return canvas;
}

const pictures = (row) => data.tiles[row].map((tile) => picture(tile, row));
const cellsIn = (columns, row) => columns.map((column) => data.cells[row][column]).filter(Boolean);

/** A large number to predict gets gaps between its thousands, which read the same in any country. */
function readable(label) {
  if (data.classes.length || !/^-?\d{5,}(\.\d+)?$/.test(label)) return label;
  return label.replace(/\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, "\u202f"));
}

/** A label stands apart from the words around it, whichever way it is written. */
const chip = (text, kind = "") => text && element("bdi", { className: `label ${kind}`, title: text }, readable(text));

function namedValues(columns, row, className) {
  const present = columns.filter((column) => data.cells[row][column] !== null);
  const pair = (column) => {
    const name = element("dt", { title: data.columns[column] }, data.columns[column]);
    return element("div", {}, name, element("dd", {}, element("bdi", {}, data.cells[row][column])));
  };
  return present.length && element("dl", { className }, ...present.map(pair));
}

function example(row) {
  return element(
    "div",
    { className: "example" },
    ...pictures(row),
    ...cellsIn(textColumns, row).map((text) => element("p", { className: "text", dir: "auto" }, text)),
    namedValues(valueColumns, row, "values"),
    namedValues(otherColumns.slice(0, MOST_OTHER_CELLS), row, "others"),
  );
}

function briefly(row) {
  const name = element("span", { className: "name", title: data.ids[row] }, nameOf(row).split(/[/\\]/).at(-1));
  if (hasPictures) return element("li", {}, ...pictures(row), chip(data.labels[row]), name);
  const words = [...cellsIn(textColumns, row), ...cellsIn(valueColumns, row)].join(" · ");
  return element("li", {}, chip(data.labels[row]), name, element("bdi", { className: "words" }, words));
}

/** Other examples under a heading. Pictures all fit. Of the rest, the first shows, and a button opens them all. */
function related(heading, rows) {
  const list = element("ul", { className: hasPictures ? "beside" : "below" }, ...rows.map(briefly));
  const opener = button("opener", toggle, rows.length > 1 ? `Show all ${rows.length}` : "Show in full");
  opener.ariaExpanded = "false";
  function toggle() {
    opener.ariaExpanded = String(list.classList.toggle("open"));
  }
  return element("div", { className: "evidence" }, element("p", {}, heading, !hasPictures && opener), list);
}
