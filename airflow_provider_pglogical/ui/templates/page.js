const ROWS_AT_FIRST = 10;
const REFRESH_MILLISECONDS = 30_000;
const LIVE_REFRESH_MILLISECONDS = 5_000;
const framed = parent !== window;

// Airflow's theme is the user's choice, and may differ from the system's.
function followTheme() {
  document.documentElement.style.colorScheme = parent.document.documentElement.style.colorScheme;
}

function filterTables() {
  for (const section of document.querySelectorAll(".tables")) {
    const search = section.querySelector("[type=search]");
    if (!search) continue;
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const more = section.querySelector(".more");
    const limit = words.length || more.control.checked ? Infinity : ROWS_AT_FIRST;
    let matches = 0;
    for (const row of section.querySelectorAll("tbody tr")) {
      row.hidden = !words.every((word) => row.dataset.words.includes(word)) || ++matches > limit;
    }
    more.hidden = words.length > 0;
    section.querySelector(".no-match").hidden = matches > 0;
  }
}

// A reload would lose what the reader has typed, opened or selected.
async function refresh() {
  let fresh = null;
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(REFRESH_MILLISECONDS) });
    if (answer.ok) fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
  } catch {
    // The page says so below.
  }
  document.getElementById("outdated").hidden = fresh !== null;
  if (!fresh || getSelection().toString()) return;
  const focused = document.activeElement.id;
  for (const element of fresh.querySelectorAll("input, details")) {
    const old = document.getElementById(element.id);
    if (old) Object.assign(element, { value: old.value, checked: old.checked, open: old.open });
  }
  document.querySelector("main").replaceWith(fresh);
  filterTables();
  document.getElementById(focused)?.focus({ preventScroll: true });
}

// A link would open inside the frame, so it is handed to Airflow's router.
function openInAirflow(event) {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  parent.history.pushState(null, "", link.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
}

if (framed) {
  followTheme();
  new MutationObserver(followTheme).observe(parent.document.documentElement, { attributes: true });
  addEventListener("click", openInAirflow);
}
addEventListener("input", filterTables);
addEventListener("DOMContentLoaded", () => {
  filterTables();
  const pause = document.querySelector("[data-live]") ? LIVE_REFRESH_MILLISECONDS : REFRESH_MILLISECONDS;
  if (!document.querySelector(".message")) setInterval(refresh, pause);
});
