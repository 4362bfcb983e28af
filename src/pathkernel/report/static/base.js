"use strict";

const byId = (id) => document.getElementById(id);

/** Runs `actions[key]` on a bare key press, unless the reader is typing. */
function onKeys(actions) {
  addEventListener("keydown", (event) => {
    const typing = event.target.matches("input, dialog *");
    if (typing || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

byId("theme").hidden = false;
byId("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
