// Paginated tables with search, filters and sorting, for the columns that tables.py encodes.
// User text is inserted into the document only as text nodes.
"use strict";

const NULL_CODE = -1;
const MAX_FILTER_OPTIONS = 1000;
const MAX_UNWRAPPED_CHARS = 22;
// Tables contain only the first 12 digits of a digest, which this pattern captures.
const FULL_DIGEST = /(?:sha256:)?\b([0-9a-f]{12})[0-9a-f]{28,}/g;

const isNumeric = (column) => column.kind === "number" || column.kind === "rate";
const isCategorical = (column) => column.kind === "choice" || column.kind === "verdict";
const formatNumber = (value) => value.toLocaleString("en");

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createCell(column, row) {
  const text = column.texts[column.codes[row]] ?? "";
  const cell = createElement("td", { className: column.kind }, text);
  cell.classList.toggle("wrapped", text.length > MAX_UNWRAPPED_CHARS);
  if (column.kind === "verdict") cell.dataset.status = text;
  if (column.kind === "rate" && text) {
    cell.style.setProperty("--rate", text.replace(/[<>]/, ""));
  }
  return cell;
}

class DataTable {
  constructor(section) {
    this.columns = JSON.parse(section.querySelector("script").textContent);
    this.searchColumns = this.columns
      .filter((column) => !isNumeric(column))
      .map(({ texts, codes }) => ({ texts: texts.map((text) => text.toLowerCase()), codes }));
    this.allRows = Uint32Array.from(this.columns[0].codes.keys());
    this.sortedRows = this.allRows;
    this.pageSize = Number(section.dataset.pageSize);

    this.body = section.querySelector("tbody");
    this.rangeOutput = section.querySelector("output");
    this.searchInput = section.querySelector("input");
    this.headers = this.columns.map((column) => this.createHeader(column));
    section.querySelector("thead tr").append(...this.headers);

    const filterBar = section.querySelector(".filters");
    this.filters = this.columns
      .filter((column) => isCategorical(column) && column.texts.length <= MAX_FILTER_OPTIONS)
      .filter((column) => column.texts.length > 1 || column.codes.includes(NULL_CODE))
      .map((column) => ({ codes: column.codes, menu: this.createMenu(column) }));
    filterBar.append(...this.filters.map(({ menu }) => menu));
    filterBar.addEventListener("input", () => this.filterRows());

    this.pagerButtons = section.querySelectorAll(".pager button");
    for (const button of this.pagerButtons) {
      button.addEventListener("click", () => this.showPage(this.pageIndex + Number(button.value)));
    }
    this.filterRows();
  }

  createHeader(column) {
    const button = createElement("button", { type: "button" }, column.title);
    const header = createElement("th", { scope: "col", className: column.kind }, button);
    button.addEventListener("click", () => this.sortRows(column, header));
    return header;
  }

  createMenu({ title, texts, codes }) {
    const options = texts.map((text, code) => new Option(text, code));
    if (codes.includes(NULL_CODE)) options.push(new Option("(none)", NULL_CODE));
    const anyOption = new Option(`Any ${title.toLowerCase()}`, "");
    return createElement("select", { ariaLabel: title }, anyOption, ...options);
  }

  // Numeric columns sort descending first. Rows with no value are last in both directions.
  sortRows(column, header) {
    const isDescending = header.ariaSort ? header.ariaSort === "ascending" : isNumeric(column);
    for (const otherHeader of this.headers) otherHeader.ariaSort = null;
    header.ariaSort = isDescending ? "descending" : "ascending";
    const ranks = column.codes.map((code) =>
      code === NULL_CODE ? column.texts.length : isDescending ? -code : code,
    );
    this.sortedRows = this.allRows.toSorted((left, right) => ranks[left] - ranks[right]);
    this.filterRows();
  }

  filterRows() {
    let rows = this.sortedRows;
    for (const { codes, menu } of this.filters) {
      const selectedCode = Number(menu.value);
      if (menu.value) rows = rows.filter((row) => codes[row] === selectedCode);
    }
    const query = this.searchInput.value.toLowerCase().replace(FULL_DIGEST, "$1");
    for (const term of query.match(/\S+/g) ?? []) {
      const rowMatches = new Uint8Array(this.allRows.length);
      for (const { texts, codes } of this.searchColumns) {
        const hits = texts.map((text) => text.includes(term));
        for (const row of rows) rowMatches[row] |= codes[row] !== NULL_CODE && hits[codes[row]];
      }
      rows = rows.filter((row) => rowMatches[row]);
    }
    this.filteredRows = rows;
    this.showPage(0);
  }

  showPage(pageIndex) {
    const rowCount = this.filteredRows.length;
    const lastPageIndex = Math.max(Math.ceil(rowCount / this.pageSize) - 1, 0);
    this.pageIndex = Math.min(Math.max(pageIndex, 0), lastPageIndex);
    const start = this.pageIndex * this.pageSize;
    const pageRows = [...this.filteredRows.subarray(start, start + this.pageSize)];
    this.body.replaceChildren(
      ...pageRows.map((row) =>
        createElement("tr", {}, ...this.columns.map((column) => createCell(column, row))),
      ),
    );
    const range = `${formatNumber(start + 1)}–${formatNumber(start + pageRows.length)}`;
    this.rangeOutput.value = rowCount ? `${range} of ${formatNumber(rowCount)}` : "Nothing matches";
    // Use aria-disabled, because the disabled attribute would remove the keyboard focus.
    for (const button of this.pagerButtons) {
      button.ariaDisabled = this.pageIndex === (Number(button.value) < 0 ? 0 : lastPageIndex);
    }
  }
}

for (const section of document.querySelectorAll(".data-table")) new DataTable(section);
