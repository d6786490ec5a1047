// Keeps the page up to date. An element with data-live is replaced when the server's HTML for it changes.
"use strict";

const PAUSE_MS = 2000;
const TIMEOUT_MS = 5000;
const STALE_MS = 4000;
const SETTLE_MS = 1000;

const servedHtml = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.outerHTML]));
let answeredAt = Date.now();
let latestRequest = 0;
let nextRefresh;

function showLocalTimes() {
  const format = new Intl.DateTimeFormat([], {
    weekday: "short", day: "numeric", month: "short", year: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit",
  });
  for (const time of document.querySelectorAll("time:not(.local)")) {
    time.textContent = format.format(new Date(time.dateTime));
    time.classList.add("local");
  }
}

// Each link and button, with a text that changes when it moves or leads elsewhere.
function placesOfControls() {
  return [...document.querySelectorAll("main a, main button")].map((control) => {
    const { x, y } = control.getBoundingClientRect();
    return [control, `${Math.round(x)} ${Math.round(y)} ${control.href ?? control.form?.action}`];
  });
}

function show(fresh) {
  const oldPlaces = new Set(placesOfControls().map(([, place]) => place));
  for (const [id, html] of servedHtml) {
    const next = fresh.getElementById(id);
    if (next.outerHTML === html) continue;
    servedHtml.set(id, next.outerHTML);
    document.getElementById(id).replaceWith(next);
  }
  document.title = fresh.title;
  showLocalTimes();
  // A click that comes just after a move was aimed at whatever was there before.
  for (const [control, place] of placesOfControls()) {
    if (!oldPlaces.has(place)) control.animate({ pointerEvents: ["none", "none"] }, SETTLE_MS);
  }
  for (const picture of document.querySelectorAll("img[data-source]")) {
    if (picture.complete && !document.hidden) picture.src = `${picture.dataset.source}?${Date.now()}`;
  }
}

async function fetchPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok && response.status !== 401) throw new Error(`HTTP ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// False after a sign-out, or a restart with other cameras.
function hasSameParts(fresh) {
  const watched = (page) => page.getElementById("watched")?.innerHTML;
  return watched(fresh) === watched(document) && [...servedHtml.keys()].every((id) => fresh.getElementById(id));
}

// A tab in the background refreshes too, since its title shows the open incidents.
async function refresh() {
  clearTimeout(nextRefresh);
  const request = ++latestRequest;
  const askedAt = Date.now();
  const fresh = await fetchPage().catch(() => null);
  if (request !== latestRequest) return;
  nextRefresh = setTimeout(refresh, PAUSE_MS);
  document.body.classList.toggle("lost", !fresh);
  if (!fresh) document.title = "No answer · patchcanary";
  else if (!hasSameParts(fresh)) location.reload();
  else {
    show(fresh);
    answeredAt = askedAt;
  }
  markIfStale();
}

// A hidden tab counts as stale, since the browser may freeze it and later show it before any script has run.
function markIfStale() {
  document.body.classList.toggle("stale", document.hidden || Date.now() - answeredAt > STALE_MS);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("#summary form")) return;
  form.inert = true; // A double click sends the form once.
  // A plain submission would add to the history, and Back would then not lead to the list.
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form));
  const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
  if (!response?.ok) return form.submit(); // This shows the server's reason.
  history.replaceState(null, "", response.url);
  await refresh();
  form.inert = false;
});

// Times are shown in the browser's time zone, so the chosen day must be cut in that zone too.
document.getElementById("filter")?.addEventListener("formdata", ({ formData }) => {
  if (!formData.get("day")) return;
  const midnight = new Date(`${formData.get("day")}T00:00`);
  formData.set("since", midnight.toISOString());
  midnight.setHours(24);
  formData.set("until", midnight.toISOString());
});

// A link that ends in #token=... signs in by itself. A browser does not send that part to any server or proxy.
if (location.hash.startsWith("#token=")) {
  const token = location.hash.slice("#token=".length);
  const field = document.getElementById("token");
  history.replaceState(null, "", location.pathname + location.search);
  if (field) {
    field.value = token;
    field.form.submit();
  }
}

showLocalTimes();
if (servedHtml.size) {
  nextRefresh = setTimeout(refresh, PAUSE_MS);
  setInterval(markIfStale, 500);
  document.addEventListener("visibilitychange", () => {
    answeredAt = 0;
    markIfStale();
    refresh();
  });
}
