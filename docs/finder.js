// Leads from a pasted error to its rows of the chart. docs/build.py writes CHART from chart.toml.

function rowsFor(text) {
  const flat = text.replace(/[ \t]*\r?\n[ \t]*(?=[a-z])/g, " "); // a terminal may have wrapped it
  const rows = CHART.filter((row) => row.error && new RegExp(row.error).test(flat));
  const hasClue = (row) => Boolean(row.clue) && new RegExp(row.clue).test(flat);
  const likeliest = rows.find(hasClue) || (rows.length === 1 ? rows[0] : null);
  return { likeliest, others: rows.filter((row) => row !== likeliest) };
}

function card(row, root) {
  const element = document.createElement("div");
  element.className = "chart-row";
  element.innerHTML = row.html; // ours, never the reader's
  const link = element.querySelector("a");
  link.href = root + link.getAttribute("href");
  return element;
}

function answer(text, into) {
  const root = document.documentElement.dataset.content_root || "";
  const { likeliest, others } = rowsFor(text);
  const heading = (words) => Object.assign(document.createElement("p"), { textContent: words });
  into.replaceChildren();
  if (likeliest) into.append(heading("Most likely:"), card(likeliest, root));
  if (others.length) into.append(heading(likeliest ? "If that does not fit:" : "It is one of these:"));
  into.append(...others.map((row) => card(row, root)));
  if (text.trim() && !into.hasChildNodes()) into.append(heading("The chart has no row for this."));
}

function isKnown(text) {
  const { likeliest, others } = rowsFor(text);
  return Boolean(likeliest) || others.length > 0;
}

document.addEventListener("DOMContentLoaded", () => {
  const root = document.documentElement.dataset.content_root || "";
  const finderFor = (text) => `${root}debugging.html#error=${encodeURIComponent(text)}`;
  const box = document.querySelector(".finder textarea");
  if (box) {
    const show = () => answer(box.value, document.querySelector(".finder [role=status]"));
    const fromAddress = () => {
      if (!location.hash.startsWith("#error=")) return;
      box.value = new URLSearchParams(location.hash.slice(1)).get("error");
      show();
      box.scrollIntoView({ block: "center" });
    };
    box.addEventListener("input", show);
    window.addEventListener("hashchange", fromAddress);
    fromAddress();
  }
  // The site's search wants every word on one page, which a reader's own shapes never are.
  for (const form of document.querySelectorAll("form[role=search]")) {
    form.addEventListener("submit", (event) => {
      if (!isKnown(form.elements.q.value)) return;
      event.preventDefault();
      location.assign(finderFor(form.elements.q.value));
    });
  }
  const query = new URLSearchParams(location.search).get("q") || "";
  if (location.pathname.endsWith("search.html") && isKnown(query)) location.replace(finderFor(query));
});
