// CSV, as spreadsheets read and write it.
const FORMULA = /^([\t\r]|\s*[-=+@＝＋－＠])/;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. Numbers are harmless. */
function csvCell(value) {
  let text = String(value ?? "");
  if (FORMULA.test(text) && !NUMBER.test(text)) text = `'${text}`;
  return /[",;\t\r\n]|^ /.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function download(name, lines) {
  const text = lines.map((line) => `${line.map(csvCell).join(",")}\r\n`).join("");
  const mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // tells Excel that the file is UTF-8
  const href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  element("a", { href, download: name }).click();
}

/** The cells of each line. The separator is the one in the first line. */
function parseCsv(text) {
  const separator = text.match(/[,;\t]/)?.[0] ?? ",";
  const pattern = new RegExp(` *(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))(${separator}|\\r\\n|\\r|\\n|$)`, "gy");
  const lines = [[]];
  for (const [, quoted, bare, ending] of text.matchAll(pattern)) {
    const cell = quoted?.replaceAll('""', '"') ?? bare;
    const isGuarded = cell.startsWith("'") && FORMULA.test(cell.slice(1));
    lines.at(-1).push(isGuarded ? cell.slice(1) : cell);
    if (ending !== separator) lines.push([]);
  }
  return lines.filter((line) => line.some((cell) => cell.trim()));
}
