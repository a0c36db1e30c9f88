"use strict";

const figures = JSON.parse(document.getElementById("figures").textContent);
for (const [id, figure] of Object.entries(figures)) {
  const options = { responsive: true, displayModeBar: false, showTips: false };
  Plotly.newPlot(document.querySelector("#" + id + " .plot"), figure.data, figure.layout, options);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, value: cell.dataset.value ?? cell.textContent };
  });
  // A row without a value stays last in both directions.
  rows.sort((a, b) => (a.value === "") - (b.value === "") || sign * compare(a.value, b.value));
  body.replaceChildren(...rows.map((each) => each.row));
}

function compare(a, b) {
  return Number.isNaN(a - b) ? a.localeCompare(b) : a - b;
}

for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => sortBy(heading));
}

for (const button of document.querySelectorAll(".more")) {
  button.addEventListener("click", () => button.parentNode.classList.add("all"));
}

for (const link of document.querySelectorAll("a[download]")) {
  const config = link.closest("section").querySelector("pre").textContent;
  link.href = "data:application/yaml;charset=utf-8," + encodeURIComponent(config);
}
