// What the reviewer decided, with undo. The browser keeps it, by id, for the next visit.
const KEEP = { decision: "keep" };
const DROP = { decision: "drop" };
const relabel = (label) => ({ decision: "relabel", label });

const decisions = new Map();
const undoSteps = [];
let isRemembered = true;

const storageName = (name) => `pathkernel ${data.key} ${name}`;

function remember(name, value) {
  try {
    localStorage.setItem(storageName(name), JSON.stringify(value));
    return true;
  } catch {
    return false; // storage is full, or the browser allows none
  }
}

function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(storageName(name)));
  } catch {
    return null;
  }
}

function recallDecisions() {
  decisions.clear();
  for (const [id, choice] of recall("decisions") ?? []) {
    if (rowOfId.has(id)) decisions.set(rowOfId.get(id), choice);
  }
}

/** `changes` are pairs of a row and its new decision, or undefined for none. Returns the pairs that undo them. */
function change(changes) {
  const before = changes.map(([row]) => [row, decisions.get(row)]);
  for (const [row, choice] of changes) {
    if (choice) decisions.set(row, choice);
    else decisions.delete(row);
  }
  const stored = [...decisions].map(([row, choice]) => [data.ids[row], choice]);
  isRemembered = remember("decisions", stored);
  return before;
}

function decide(changes) {
  if (changes.length) undoSteps.push(change(changes));
  showDecisions();
}

function undo() {
  const changes = undoSteps.pop();
  if (!changes) return;
  change(changes);
  showDecisions();
  if (changes.length === 1) goToRow(changes[0][0]);
}

/** The label that one key gives a row: the suggestion, or with two classes the other one. */
function proposal(row) {
  if (hasSuggestion(row)) return data.suggested[row];
  return data.classes.length === 2 ? data.classes.find((name) => name !== data.labels[row]) : undefined;
}

const hasSuggestion = (row) => Boolean(data.suggested[row]) && data.suggested[row] !== data.labels[row];

function progressText() {
  const choices = [...decisions.values()];
  const count = (decision) => counted(choices.filter((choice) => choice.decision === decision).length);
  const tally = `${count("keep")} kept, ${count("relabel")} relabelled, ${count("drop")} dropped`;
  const { done, total } = flaggedProgress();
  if (!total && !choices.length) return "Nothing reviewed yet";
  if (!total) return `${counted(choices.length)} reviewed: ${tally}`;
  const others = choices.length > done ? `, and ${plural(choices.length - done, "other")}` : "";
  return `${counted(done)} of ${counted(total)} flagged reviewed${others}: ${tally}`;
}

function flaggedProgress() {
  const done = [...decisions.keys()].filter((row) => data.flagged[row]).length;
  return { done, total: data.flagged.reduce((sum, flag) => sum + flag, 0) };
}
