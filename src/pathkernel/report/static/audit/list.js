// The list: its order, filters, pages and keys. Only one page of rows is ever in the document.
const PAGE_SIZE = 50;
const FILTERS = ["search", "showing", "label"];
const SHOWING = {
  all: () => true,
  flagged: (row) => data.flagged[row],
  open: (row) => data.flagged[row] && !decisions.has(row),
  unflagged: (row) => !data.flagged[row],
  undecided: (row) => !decisions.has(row),
  decided: (row) => decisions.has(row),
  keep: (row) => decisions.get(row)?.decision === "keep",
  relabel: (row) => decisions.get(row)?.decision === "relabel",
  drop: (row) => decisions.get(row)?.decision === "drop",
};
const sortHeaders = [...document.querySelectorAll("[data-sort]")];
const state = { sort: "scores", descending: true, sorted: everyRow, matching: everyRow, page: 0 };

const lines = () => [...byId("rows").children];
const pageCount = () => Math.max(1, Math.ceil(state.matching.length / PAGE_SIZE));

// Order and filters

function sortBy(name, descending) {
  const values = data[name];
  const numbers = values.map(Number);
  const compare = numbers.some(Number.isNaN)
    ? (a, b) => collator.compare(values[a], values[b])
    : (a, b) => numbers[a] - numbers[b];
  Object.assign(state, { sort: name, descending });
  state.sorted = everyRow.toSorted(descending ? (a, b) => compare(b, a) : compare);
  for (const header of sortHeaders) {
    header.ariaSort = null;
    if (header.dataset.sort === name) header.ariaSort = descending ? "descending" : "ascending";
  }
}

/** The rows of a finding stand group by group. */
function shownRows(showing) {
  if (Object.hasOwn(SHOWING, showing)) return state.sorted.filter(SHOWING[showing]);
  const groups = groupsOfRows[Number(showing)];
  return [...new Set(state.sorted.flatMap((row) => groups.get(row) ?? []))];
}

/** A row that is decided stays in the list until the filters next change, so that nothing moves under the pointer. */
function filter(page = 0) {
  const [query, showing, label] = FILTERS.map((id) => byId(id).value);
  const shown = shownRows(showing).filter((row) => !label || data.labels[row] === label);
  state.matching = search(query, shown);
  const hidden = query.trim() ? search(query, everyRow).length - state.matching.length : 0;
  byId("hidden-matches").hidden = !hidden;
  byId("hidden-matches").textContent = `The filters hide ${counted(hidden)} more. Show all`;
  const hasGroups = data.findings[showing]?.groups.some((group) => group.length > 1);
  Object.assign(byId("thin"), { hidden: !hasGroups, disabled: !hasGroups });
  showPage(page);
}

function setFilters(values) {
  for (const [id, value] of Object.entries(values)) byId(id).value = value;
  byId("showing").value ||= "all";
  byId("label").selectedIndex = Math.max(byId("label").selectedIndex, 0);
}

function showPage(page) {
  state.page = Math.min(Math.max(Math.trunc(page) || 0, 0), pageCount() - 1);
  const first = state.page * PAGE_SIZE;
  const rows = state.matching.slice(first, first + PAGE_SIZE);
  byId("rows").replaceChildren(...rows.map(tableRow));
  byId("status").textContent = rows.length
    ? `${counted(first + 1)} to ${counted(first + rows.length)} of ${counted(state.matching.length)}`
    : "No example matches";
  Object.assign(byId("page"), { value: state.page + 1, max: pageCount() });
  byId("pages").textContent = counted(pageCount());
  byId("previous").disabled = state.page === 0;
  byId("next").disabled = state.page === pageCount() - 1;
  byId("export").textContent = `Export the ${counted(state.matching.length)} listed`;
  byId("export").disabled = !rows.length;
  showDecisions();
  const filters = Object.fromEntries(FILTERS.map((id) => [id, byId(id).value]));
  remember("view", { filters, sort: state.sort, descending: state.descending, page: state.page });
  if (byId("listing").getBoundingClientRect().top < 0) scrollTo(0, byId("listing").offsetTop);
}

// Decisions

const undecided = () => state.matching.filter((row) => !decisions.has(row));

function showDecisions() {
  lines().forEach(showDecision);
  const { done, total } = flaggedProgress();
  Object.assign(byId("progress"), { value: done, max: total || 1, hidden: !total });
  byId("tally").textContent = progressText();
  byId("save").textContent = `Save ${plural(decisions.size, "decision")}`;
  byId("save").disabled = !decisions.size;
  byId("undo").disabled = !undoSteps.length;
  byId("forgetful").hidden = isRemembered;
  byId("bulk").options[0].textContent = `For the ${counted(undecided().length)} undecided…`;
  say("");
}

/**
 * Of each group one row stays: one that the reviewer has kept, or else the least doubtful. Where labels conflict and
 * the reviewer has kept none, only a person can say which is right, so nothing is decided.
 */
function thinned(row) {
  const group = groupsOfRows[Number(byId("showing").value)].get(row);
  const remaining = group.filter((other) => decisions.get(other)?.decision !== "drop");
  if (remaining.some((other) => decisions.has(other))) return DROP;
  if (remaining.some((other) => data.labels[other] !== data.labels[row])) return undefined;
  return row === Math.max(...remaining) ? KEEP : DROP;
}

const BULK = {
  keep: () => KEEP,
  relabel: (row) => hasSuggestion(row) && relabel(data.suggested[row]),
  drop: () => DROP,
  thin: thinned,
};

function decideListed(choose) {
  const changes = undecided().map((row) => [row, choose(row)]).filter(([, choice]) => choice);
  decide(changes);
  const reason = choose === thinned ? "their labels conflict" : "they have no other suggestion";
  const left = undecided().length ? ` ${counted(undecided().length)} are left to you, as ${reason}.` : "";
  say(`Decided ${plural(changes.length, "example")} at once. Undo takes that back.${left}`);
}

// Keys

/** Whether some of the row shows between the bars that stick to the window's edges. */
function isInView(line) {
  const { top, bottom } = line.getBoundingClientRect();
  const ceiling = Math.max(0, byId("toolbar").getBoundingClientRect().bottom);
  const floor = Math.min(innerHeight, byId("bar").getBoundingClientRect().top);
  return bottom > ceiling + 24 && top < floor - 24;
}

function currentLine() {
  const line = document.activeElement.closest(".row");
  return line && isInView(line) ? line : undefined;
}

function goToRow(row) {
  const place = state.matching.indexOf(row);
  if (place < 0) return;
  if (Math.floor(place / PAGE_SIZE) !== state.page) showPage(place / PAGE_SIZE);
  const line = lines()[place % PAGE_SIZE];
  line.focus({ preventScroll: true });
  line.scrollIntoView({ block: "nearest" });
}

/** From the current row, or onto the first in view if the reader has scrolled away from it. */
function move(by) {
  const current = currentLine();
  const line = current ?? lines().find(isInView) ?? lines()[0];
  if (!line) return;
  const place = state.matching.indexOf(Number(line.dataset.row));
  goToRow(state.matching[place + (current ? by : 0)]);
}

/** A key decides only a row that the reader can see is the current one. Otherwise it makes one current. */
const onCurrentRow = (action) => () => (currentLine() ? action(Number(currentLine().dataset.row)) : move(0));

function decideAndGoOn(row, choice) {
  decide([[row, choice]]);
  move(1);
}

const askAndGoOn = (row) => askLabel(row, () => move(1));

onKeys({
  j: () => move(1),
  k: () => move(-1),
  1: onCurrentRow((row) => decideAndGoOn(row, KEEP)),
  2: onCurrentRow((row) => (proposal(row) ? decideAndGoOn(row, relabel(proposal(row))) : askAndGoOn(row))),
  3: onCurrentRow((row) => decideAndGoOn(row, DROP)),
  4: onCurrentRow(askAndGoOn),
  u: undo,
  "/": () => byId("search").focus(),
});

// Wiring

byId("search").oninput = () => filter();
byId("search").onkeydown = (event) => {
  if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
  event.preventDefault(); // or Escape would empty the box
  event.target.blur();
  if (event.key === "Enter") move(0);
};
for (const id of ["showing", "label"]) byId(id).onchange = () => filter();
for (const header of sortHeaders) {
  header.onclick = () => {
    const name = header.dataset.sort;
    sortBy(name, name === state.sort ? !state.descending : name === "scores");
    filter();
  };
}
for (const opener of document.querySelectorAll("[data-finding]")) {
  opener.onclick = () => {
    setFilters({ search: "", showing: opener.dataset.finding, label: "" });
    filter();
    byId("listing").scrollIntoView();
  };
}
byId("hidden-matches").onclick = () => {
  setFilters({ showing: "all", label: "" });
  filter();
};
byId("bulk").onchange = (event) => {
  decideListed(BULK[event.target.value]);
  event.target.value = "";
};
byId("file").onchange = async (event) => {
  await loadDecisions(event.target.files[0]);
  event.target.value = ""; // so that the same file can be chosen again
};
byId("previous").onclick = () => showPage(state.page - 1);
byId("next").onclick = () => showPage(state.page + 1);
byId("page").onchange = () => showPage(byId("page").value - 1);
byId("export").onclick = () => exportList(state.matching);
byId("save").onclick = saveDecisions;
byId("load").onclick = () => byId("file").click();
byId("undo").onclick = undo;
byId("cancel").onclick = () => byId("chooser").close();

// Another tab may show the same audit.
addEventListener("storage", (event) => {
  if (event.key !== storageName("decisions")) return;
  recallDecisions();
  showDecisions();
});
addEventListener("beforeunload", (event) => {
  if (!isRemembered && decisions.size) event.preventDefault();
});

const labelNames = data.classes.toSorted(collator.compare);
byId("label").hidden = !labelNames.length;
byId("label").append(...labelNames.map((label) => new Option(label, label)));
byId("listing").classList.toggle("unsuggested", !data.suggested.some(Boolean));
byId("listing").classList.toggle("unranked", !data.ranked);
byId("listing").classList.toggle("named", data.ids.some((id) => id.length > 8));

const lastView = recall("view") ?? { filters: {}, sort: "scores", descending: true, page: 0 };
recallDecisions();
setFilters(lastView.filters);
sortBy(lastView.sort, lastView.descending);
filter(lastView.page);
