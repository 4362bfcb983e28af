// Saving decisions and lists as CSV, and loading decisions again.

/** The header, then a line for each row: the `results`, then the example's own columns. */
function withOwnColumns(results, rows) {
  const taken = new Set([...Object.keys(results), ...data.columns]);
  const freeName = (name) => (taken.has(name) ? freeName(`${name} (original)`) : name);
  const clashes = (name) => Object.hasOwn(results, name.toLowerCase());
  const own = data.columns.map((name) => (clashes(name) ? freeName(`${name} (original)`) : name));
  const line = (row) => [...Object.values(results).map((cell) => cell(row)), ...data.cells[row]];
  return [[...Object.keys(results), ...own], ...rows.map(line)];
}

function saveDecisions() {
  const results = {
    row: (row) => data.ids[row],
    decision: (row) => decisions.get(row).decision,
    label: (row) => decisions.get(row).label,
  };
  if (data.fingerprints) results.fingerprint = (row) => data.fingerprints[row];
  const rows = [...decisions.keys()].sort((a, b) => collator.compare(data.ids[a], data.ids[b]));
  download("decisions.csv", withOwnColumns(results, rows));
  say(`Saved ${plural(rows.length, "decision")} as decisions.csv, where your browser puts downloads.`);
  const isNew = ({ label }) => label !== undefined && data.classes.length > 0 && !data.classes.includes(label);
  byId("new-labels")?.toggleAttribute("hidden", ![...decisions.values()].some(isNew));
  byId("next-step").hidden = false;
}

function exportList(rows) {
  const results = {
    [data.idName]: (row) => data.ids[row],
    label: (row) => data.labels[row],
    suggested: (row) => data.suggested[row],
    score: (row) => data.scores[row],
    flagged: (row) => Boolean(data.flagged[row]),
    evidence: (row) => data.evidence[row].map((other) => data.ids[other]).join(", "),
    reviewed: (row) => Object.values(decisions.get(row) ?? {}).join(" as "),
  };
  if (data.probability) results.probability = (row) => data.probability[row];
  download("labels-to-check.csv", withOwnColumns(results, rows));
}

/** The changes that a file of decisions asks for. Throws an error that says why, if any line does not fit. */
function changesIn(text) {
  const [header = [], ...lines] = parseCsv(text);
  const names = header.map((name) => name.trim().toLowerCase());
  if (!names.includes("row") || !names.includes("decision")) {
    throw new Error("Its first line must be row,decision,label.");
  }
  const changes = new Map();
  for (const line of lines) {
    const cell = (name) => (line[names.indexOf(name)] ?? "").trim();
    const decision = cell("decision").toLowerCase();
    if (!decision) continue;
    const row = rowOfId.get(cell("row"));
    const isOtherRow = cell("fingerprint") && cell("fingerprint") !== data.fingerprints?.[row];
    if (row === undefined || isOtherRow) {
      throw new Error(`It was made for other data: its row ${cell("row")} is not on this page.`);
    }
    const isRelabel = decision === "relabel" && cell("label");
    if (!isRelabel && decision !== "keep" && decision !== "drop") {
      throw new Error(`Row ${cell("row")} needs keep, drop, or relabel with a label.`);
    }
    changes.set(row, isRelabel ? relabel(knownLabel(cell("label"))) : { decision });
  }
  return [...changes];
}

function knownLabel(text) {
  if (data.classes.includes(text)) return text;
  return data.classes.find((name) => folded(name) === folded(text)) ?? text;
}

async function loadDecisions(file) {
  try {
    const changes = changesIn(await file.text());
    decide(changes);
    say(`Loaded ${plural(changes.length, "decision")} from ${file.name}.`);
  } catch (error) {
    say(`Nothing was loaded from ${file.name}. ${error.message}`);
  }
}

function say(message) {
  byId("message").textContent = message;
}
