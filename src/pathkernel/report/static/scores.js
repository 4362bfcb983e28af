const queries = [...document.querySelectorAll(".query")];

function moveQuery(by) {
  const focused = queries.indexOf(document.activeElement.closest(".query"));
  const box = queries[focused]?.getBoundingClientRect();
  const inSight = box && box.bottom > 0 && box.top < innerHeight;
  const current = inSight ? focused : queries.findLastIndex((query) => query.getBoundingClientRect().top < 40);
  queries[current + by]?.focus({ preventScroll: true });
  queries[current + by]?.scrollIntoView();
}

onKeys({ j: () => moveQuery(1), k: () => moveQuery(-1) });

addEventListener("beforeprint", () => {
  for (const account of document.querySelectorAll("details")) account.open = true;
});
