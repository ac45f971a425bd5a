"use strict";

const search = document.getElementById("search");
const graphs = [...document.querySelectorAll(".graph")].map((element) => ({
  element,
  wasOpen: element.open,
  lines: [...element.querySelectorAll(".line")].map((line) => ({
    element: line,
    summary: line.firstChild.textContent.toLowerCase(),
    code: line.lastChild.textContent.toLowerCase(),
  })),
}));
// Laying out thousands of open operator lists would freeze the page.
const MOST_LINES_OPEN = 40;

// A query that ends in a number matches only that number, so that layers.1 is not layers.10.
function matcher(query) {
  const literal = query.replace(/[^\w\s]/g, "\\$&");
  const pattern = new RegExp(/\d$/.test(query) ? `${literal}(?!\\d)` : literal);
  return (text) => pattern.test(text);
}

function filter() {
  const query = search.value.trim().toLowerCase();
  const matches = matcher(query);
  let found = 0;
  for (const graph of graphs) {
    const before = found;
    for (const line of graph.lines) {
      const inSummary = matches(line.summary);
      const isShown = inSummary || matches(line.code);
      found += isShown;
      line.element.hidden = !isShown;
      line.element.open = isShown && !inSummary && found <= MOST_LINES_OPEN;
    }
    for (const fold of graph.element.querySelectorAll(".fold")) {
      fold.hidden = !fold.querySelector(".line:not([hidden])");
      fold.open = Boolean(query);
      fold.firstChild.hidden = Boolean(query);
    }
    graph.element.hidden = found === before;
    graph.element.open = query ? found > before : graph.wasOpen;
  }
  document.getElementById("found").value = query ? `${found} line${found === 1 ? "" : "s"}` : "";
}

search?.addEventListener("input", filter);

document.addEventListener("click", (event) => {
  const unit = event.target.closest("[data-unit]")?.dataset.unit;
  if (search && unit !== undefined) {
    search.value = unit;
    filter();
    document.getElementById("graphs").scrollIntoView();
  }
});

document.getElementById("zoom")?.addEventListener("input", (event) => {
  const frame = document.getElementById("chart-frame");
  const middle = (frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth;
  document.getElementById("chart").style.width = `${100 * 2 ** event.target.value}%`;
  frame.scrollLeft = middle * frame.scrollWidth - frame.clientWidth / 2;
});
