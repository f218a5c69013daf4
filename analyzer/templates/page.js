// Sorts and filters the table of layers. It moves rows, and never turns their text into markup.
"use strict";
{
  const table = document.querySelector("#layers table");
  const filter = document.querySelector("#layers input");
  const rows = table ? [...table.tBodies[0].rows] : [];
  const headings = table ? [...table.tHead.rows[0].cells] : [];
  const collator = new Intl.Collator(undefined, { numeric: true });
  const textsOf = (row) => [...row.querySelectorAll("td:not(.number)")].map((cell) => cell.textContent.toLowerCase());
  const texts = new Map(rows.map((row) => [row, textsOf(row)]));
  let sorted = rows;

  const sortBy = (heading) => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = rows.map((row) => {
      const cell = row.cells[heading.cellIndex];
      return { row, text: cell.textContent, value: Number(cell.dataset.value) };
    });
    const isNumber = heading.classList.contains("number");
    const order = (left, right) => (isNumber ? left.value - right.value : collator.compare(left.text, right.text));
    // Empty cells go last in either direction.
    keyed.sort((left, right) => (left.text && right.text ? sign * order(left, right) : !left.text - !right.text));
    sorted = keyed.map(({ row }) => row);
    show();
  };

  const holdsInOrder = (text, parts) => {
    let from = 0;
    return parts.every((part) => {
      const at = text.indexOf(part, from);
      from = at + part.length;
      return at >= 0;
    });
  };

  const show = () => {
    const parts = filter.value.trim().toLowerCase().split("*");
    const matching = sorted.filter((row) => texts.get(row).some((text) => holdsInOrder(text, parts)));
    const shown = matching.slice(0, Number(table.dataset.mostShown));
    shown.forEach((row) => (row.hidden = false));
    table.tBodies[0].replaceChildren(...shown);
    const cut = shown.length < matching.length ? `; the first ${shown.length} are shown` : "";
    document.querySelector("#layers output").textContent = `${matching.length} of ${rows.length} layers${cut}`;
  };

  headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
  if (filter) {
    filter.addEventListener("input", show);
    show();
  }
}
