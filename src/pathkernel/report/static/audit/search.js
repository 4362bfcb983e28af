// Which rows a search finds.
const ROW_QUERY = /^(?:#|row |id )\s*(.+)$/i;
const TERM = /["“”]([^"“”]*)["“”]?|(\S+)/g;
let searchable;

/** Without case, accents and spacing, so that "cafe" finds "Café". */
function folded(text) {
  const unaccented = text.normalize("NFKD").replace(/\p{M}/gu, "");
  return unaccented.toUpperCase().toLowerCase().replace(/\s+/g, " ").trim(); // by way of capitals, ß becomes ss
}

function searchText(row) {
  const cells = [data.ids[row], data.labels[row], ...data.cells[row]];
  return cells.map((cell) => folded(cell ?? "")).join("\n");
}

/** A whole number must stand whole: 12 does not find 120. */
function matcher(term) {
  if (!/^\d+$/.test(term)) return (text) => text.includes(term);
  const pattern = new RegExp(`(?<!\\d[.,]?)${term}(?![.,]?\\d)`);
  return (text) => pattern.test(text);
}

/** Those of `rows` that hold all terms and quoted phrases. The row of that name, then exact phrases, come first. */
function search(query, rows) {
  query = query.trim();
  if (!query) return rows;
  const asked = rowOfId.get(query.match(ROW_QUERY)?.[1]);
  if (asked !== undefined) return rows.filter((row) => row === asked);
  searchable ??= everyRow.map(searchText);
  const matchers = [...query.matchAll(TERM)].map(([, phrase, word]) => matcher(folded(phrase ?? word)));
  const found = rows.filter((row) => matchers.every((matches) => matches(searchable[row])));
  const phrase = folded(query);
  const rank = (row) => (data.ids[row] === query ? 0 : searchable[row].includes(phrase) ? 1 : 2);
  const ranks = new Map(found.map((row) => [row, rank(row)]));
  return found.sort((a, b) => ranks.get(a) - ranks.get(b));
}
