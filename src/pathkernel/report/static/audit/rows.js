// One row of the list, with the buttons that decide it.
const MOST_OF_A_GROUP = 5;
const MOST_CHOICES = 40;

function percent(probability) {
  if (probability === null) return "cannot judge";
  if (probability > 0.99) return "over 99%";
  return probability < 0.01 ? "under 1%" : `${Math.round(100 * probability)}%`;
}

/** The text of a row's number, and how full its bar is. */
function measure(row) {
  if (data.probability) return [percent(data.probability[row]), data.probability[row]];
  const [highest, lowest] = [data.scores[0], data.scores.at(-1)];
  const text = data.scores[row].toLocaleString("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
  return [text.replace("-", "−"), (data.scores[row] - lowest) / (highest - lowest || 1)];
}

function score(row) {
  const [text, share] = measure(row);
  const meter = element("i", { className: "meter" });
  meter.style.setProperty("--full", `${100 * share}%`);
  const flag = data.flagged[row] && element("span", { className: "flag" }, "flagged");
  return element("span", { className: flag ? "score down" : "score total" }, element("b", {}, text), meter, flag);
}

/** What speaks against a row: similar rows with other labels, and the findings that it is part of. */
function evidence(row) {
  const parts = [];
  if (data.evidence[row].length) parts.push(related("Nearest with another label", data.evidence[row]));
  data.findings.forEach(({ tag }, index) => {
    const others = groupsOfRows[index].get(row)?.filter((other) => other !== row);
    if (!others) return;
    const mark = element("span", { className: "tag" }, tag);
    const heading = element("span", {}, mark, others.length && ` with ${plural(others.length, "other")}`);
    parts.push(others.length ? related(heading, others.slice(0, MOST_OF_A_GROUP)) : element("p", {}, heading));
  });
  return parts;
}

/** Pressing the decision that a row already has takes it back. */
function toggle(row, choice) {
  const current = decisions.get(row);
  const isSame = current?.decision === choice.decision && current?.label === choice.label;
  decide([[row, isSame ? undefined : choice]]);
}

function controls(row) {
  const relabelPressed = () => {
    const label = decisions.get(row)?.label ?? proposal(row);
    if (label === undefined) askLabel(row);
    else toggle(row, relabel(label));
  };
  return element(
    "div",
    { className: "controls", role: "group", ariaLabel: `Decision for ${nameOf(row)}` },
    button("keep", () => toggle(row, KEEP), "Keep"),
    button("drop", () => toggle(row, DROP), "Drop"),
    button("other", () => askLabel(row), "Other…"),
    button("relabel", relabelPressed),
  );
}

function tableRow(row) {
  const cell = (name, ...children) => {
    const node = element("td", { className: name }, ...children);
    node.dataset.heading = byId(`heading-${name}`).textContent;
    return node;
  };
  const line = element(
    "tr",
    { className: "row", tabIndex: -1 },
    cell("id", data.ids[row]),
    cell("content", example(row), ...evidence(row)),
    cell("given", chip(data.labels[row])),
    cell("suggestion", chip(data.suggested[row], hasSuggestion(row) ? "suggested" : "agreeing")),
    cell("number", score(row)),
    cell("decision", controls(row)),
  );
  line.dataset.row = row;
  return line;
}

function showDecision(line) {
  const row = Number(line.dataset.row);
  const choice = decisions.get(row);
  line.dataset.decision = choice?.decision ?? "";
  for (const name of ["keep", "relabel", "drop"]) {
    line.querySelector(`.${name}`).ariaPressed = String(choice?.decision === name);
  }
  const label = choice?.label ?? proposal(row);
  const words = label === undefined ? ["Relabel…"] : ["Relabel as ", element("bdi", {}, readable(label))];
  line.querySelector(".other").hidden = label === undefined;
  line.querySelector(".relabel").replaceChildren(...words);
}

/** Opens the dialog in which a label is chosen or typed. `then` runs once one was. */
function askLabel(row, then) {
  const [dialog, input] = [byId("chooser"), byId("typed-label")];
  const choose = (label) => {
    dialog.close();
    decide([[row, label === data.labels[row] ? KEEP : relabel(label)]]);
    goToRow(row);
    then?.();
  };
  const offered = () => data.classes.filter((name) => folded(name).includes(folded(input.value)));
  input.oninput = () => {
    const typed = input.value.trim();
    const offer = (name) => button("", () => choose(name), element("bdi", {}, name));
    const isNew = typed && !data.classes.includes(knownLabel(typed));
    const asNew = button("new", () => choose(typed), data.classes.length ? "New label: " : "Use ", chip(typed));
    byId("choices").replaceChildren(...offered().slice(0, MOST_CHOICES).map(offer));
    if (isNew) byId("choices").append(asNew);
  };
  input.onkeydown = (event) => {
    const typed = knownLabel(input.value.trim());
    if (event.key !== "Enter" || !typed) return;
    event.preventDefault();
    choose(data.classes.includes(typed) ? typed : (offered()[0] ?? typed));
  };
  byId("chooser-title").textContent = `A label for ${nameOf(row)}`;
  input.value = "";
  input.oninput();
  dialog.showModal();
}
