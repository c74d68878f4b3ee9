// Comforts only: every page works without them. Text is always set as text, never as HTML.
"use strict";

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const source = document.getElementById(button.dataset.copy);
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(source);
    }
  });
}

for (const input of document.querySelectorAll("[data-filter]")) {
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/);
    for (const row of document.getElementById(input.dataset.filter).tBodies[0].rows) {
      const name = row.cells[0].textContent.toLowerCase();
      row.hidden = !words.every((word) => name.includes(word));
    }
  });
}

for (const chart of document.querySelectorAll(".chart")) {
  const output = chart.closest("section").querySelector("output");
  const lines = [...chart.querySelectorAll(".line")].map((line) => [...line.querySelectorAll("circle")]);
  const point = (dots) => {
    chart.querySelectorAll(".near").forEach((dot) => dot.classList.remove("near"));
    dots.forEach((dot) => dot.classList.add("near"));
    output.textContent = dots.map((dot) => dot.dataset.label).join(" · ");
  };
  chart.addEventListener("pointerleave", () => point([]));
  chart.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const away = (dot) => Math.abs(dot.cx.baseVal.value - x);
    point(lines.map((dots) => dots.reduce((a, b) => (away(b) < away(a) ? b : a))));
  });
}
