// Search, sorting and a list of contents. Without a script, every page is still complete.

function tablesBelow(field) {
  const follows = (element) => field.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING;
  return [...field.closest("article").querySelectorAll(":scope > .table")].filter(follows);
}

function filter(field) {
  const words = field.value.toLowerCase().split(/\s+/).filter(Boolean);
  let shown = 0;
  let all = 0;
  for (const table of tablesBelow(field)) {
    const heading = table.previousElementSibling.matches(".leads") ? table.previousElementSibling : null;
    const rows = [...table.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const text = [heading, ...row.cells].map((part) => part?.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    const matches = rows.filter((row) => !row.hidden).length;
    table.hidden = !matches;
    if (heading) heading.hidden = !matches;
    shown += matches;
    all += rows.length;
  }
  field.nextElementSibling.textContent = words.length ? `${shown} of ${all} rows` : "";
}

function sort(header) {
  const body = header.closest("table").tBodies[0];
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  const isNumber = header.classList.contains("number");
  const text = (row) => row.cells[header.cellIndex].textContent;
  const number = (row) => parseFloat(text(row).replaceAll(",", ""));
  const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || direction * (number(a) - number(b)) || 0;
  const byText = (a, b) => direction * text(a).localeCompare(text(b), "en", { numeric: true });
  body.append(...[...body.rows].sort(isNumber ? byNumber : byText));
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
}

function listContents(article) {
  const headings = [...article.querySelectorAll(":scope > h2")];
  if (headings.length < 4) return;
  const list = Object.assign(document.createElement("nav"), { className: "contents" });
  for (const [index, heading] of headings.entries()) {
    heading.id = `${article.id}-${index + 1}`;
    list.append(Object.assign(document.createElement("a"), { href: `#${heading.id}`, textContent: heading.textContent }));
  }
  article.querySelector(".stamp").after(list);
}

document.querySelectorAll("article").forEach(listContents);
for (const field of document.querySelectorAll(".search input")) {
  field.parentElement.hidden = false;
  field.addEventListener("input", () => filter(field));
}
for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => sort(header));
}
