// Keeps the page up to date. An element with data-live is replaced when the server gives it another value.
"use strict";

const PAUSE_MS = 2000;
const TIMEOUT_MS = 5000;

function showLocalTimes() {
  for (const time of document.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  }
}

function showLost(isLost) {
  document.getElementById("lost").hidden = !isLost;
  document.body.classList.toggle("lost", isLost);
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    if (next && next.dataset.live !== part.dataset.live) part.replaceWith(next);
  }
  for (const picture of document.querySelectorAll("img[data-source]")) {
    if (picture.complete) picture.src = `${picture.dataset.source}?${Date.now()}`;
  }
  showLocalTimes();
}

async function keepRefreshing() {
  if (!document.hidden) await refresh().then(() => showLost(false), () => showLost(true));
  setTimeout(keepRefreshing, PAUSE_MS);
}

showLocalTimes();
if (document.querySelector("[data-live]")) setTimeout(keepRefreshing, PAUSE_MS);
