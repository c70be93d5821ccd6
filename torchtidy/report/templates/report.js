"use strict";
// The page reads well without this script, which adds the controls.
const root = document.documentElement;
const byId = (id) => document.getElementById(id);
root.classList.add("has-script");

byId("theme").addEventListener("click", () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
});

function filterFindings() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const safeties = byId("safety").value.split(" ").filter(Boolean);
  for (const card of document.querySelectorAll(".finding")) {
    const parts = card.querySelectorAll("summary, .message, .notes, .source");
    const text = [card.dataset.pattern, ...[...parts].map((part) => part.textContent)].join(" ").toLowerCase();
    const isSafe = !safeties.length || safeties.includes(card.dataset.safety);
    card.hidden = !(isSafe && words.every((word) => text.includes(word)));
  }
  byId("no-match").hidden = Boolean(document.querySelector(".finding:not([hidden])"));
  if (words.length && document.querySelector("#minor .finding:not([hidden])")) byId("minor").open = true;
}

function sortFindings() {
  const key = byId("order").value;
  const compare = ["saving", "count"].includes(key)
    ? (a, b) => b.dataset[key] - a.dataset[key]
    : (a, b) => a.dataset[key].localeCompare(b.dataset[key], "en", { numeric: true });
  for (const list of document.querySelectorAll(".cards")) list.append(...[...list.children].sort(compare));
}

byId("search")?.addEventListener("input", filterFindings);
byId("safety")?.addEventListener("change", filterFindings);
byId("order")?.addEventListener("change", sortFindings);

byId("zoom")?.addEventListener("input", (event) => {
  const scroller = document.querySelector(".scroller");
  const middle = (scroller.scrollLeft + scroller.clientWidth / 2) / scroller.scrollWidth;
  scroller.firstElementChild.style.width = `${100 * 2 ** event.target.value}%`;
  scroller.scrollLeft = middle * scroller.scrollWidth - scroller.clientWidth / 2;
});

// A link's target may be folded away or filtered out.
function reveal(id) {
  const target = byId(id);
  if (!target) return;
  if (target.hidden) {
    byId("search").value = byId("safety").value = "";
    filterFindings();
  }
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.scrollIntoView();
  target.querySelector(":scope > summary")?.focus({ preventScroll: true });
}

async function copy(button) {
  const code = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (link) {
    // In a notebook's frame, the browser would resolve the link against the notebook's own address.
    if (location.protocol === "about:") event.preventDefault();
    reveal(link.getAttribute("href").slice(1));
  }
  const button = event.target.closest(".copy");
  if (button) copy(button);
});
addEventListener("hashchange", () => reveal(location.hash.slice(1)));
if (location.hash) reveal(location.hash.slice(1));
