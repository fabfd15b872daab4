// Keeps the page current and sends its forms to the API. All markup comes from the server.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function showLocalTimes() {
  const style = { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" };
  for (const time of all("time")) time.textContent = new Date(time.dateTime).toLocaleString(undefined, style);
}

const movedAt = new Map();

// What the reader has typed, unfolded or focused outlasts the new page.
function replace(page) {
  const old = document.querySelector("main"), active = document.activeElement;
  const focusable = "a, button, summary, input, select, textarea";
  const twins = (within) => all(focusable, within).filter((it) => it.outerHTML === active.outerHTML && it.form?.id === active.form?.id);
  const next = page.querySelector("main"), twin = twins(next)[twins(old).indexOf(active)];
  const selection = [active.selectionStart, active.selectionEnd];
  const places = new Map(all("form[id]", old).map((form) => [form.id, form.offsetTop]));
  old.replaceWith(next);
  // A click that was meant for one card must not hit the one that has taken its place.
  for (const form of all("form[id]", next)) {
    if (places.get(form.id) !== form.offsetTop) movedAt.set(form.id, Date.now());
    form.animate({ pointerEvents: ["none", "none"] }, Math.max(0, (movedAt.get(form.id) ?? 0) + 800 - Date.now()));
  }
  for (const was of all("details[id], input[id], select[id], textarea[id], form[id]", old)) {
    const now = document.getElementById(was.id);
    if (!now) continue;
    if (was.matches("details")) now.open = was.open;
    else if (was.matches("form")) now.querySelector(".error").textContent = was.querySelector(".error").textContent;
    else if (was.matches("select") || was.value !== was.defaultValue) now.value = was.value;
    if (was.checked) now.checked = true;
  }
  (twin ?? (old.contains(active) ? next : null))?.focus({ preventScroll: true });
  if (selection[0] != null) twin?.setSelectionRange(...selection);
  document.title = page.title;
  showLocalTimes();
}

let shown = null, loading = false, stale = false;
async function refresh() {
  stale = true;
  // Replacing the page would close a list of options, drop a selection, or swallow a click.
  if (loading || document.hidden || document.querySelector("main select:focus, main :active") || !getSelection().isCollapsed && !document.activeElement.matches("input, textarea")) return;
  [loading, stale] = [true, false];
  try {
    const response = await fetch(location.href);
    if (response.redirected) return location.assign(response.url);
    const text = await response.text();
    if (response.ok && text !== shown) replace(new DOMParser().parseFromString((shown = text), "text/html"));
  } catch {
    // The stream says that the daemon is away.
  } finally {
    setTimeout(() => ((loading = false), stale && refresh()), 250);
  }
}

function listen() {
  const live = document.getElementById("live"), feature = location.pathname.match(/^\/features\/([^/]+)/)?.[1];
  const events = new EventSource("/api/v1/events");
  events.onopen = () => {
    if (live.textContent) for (const note of all("#live, form .error")) note.textContent = "";
    refresh();
  };
  events.onmessage = (event) => (!feature || JSON.parse(event.data).feature.startsWith(feature)) && refresh();
  events.onerror = () => {
    live.textContent = "Offline";
    if (events.readyState === EventSource.CLOSED) setTimeout(() => (refresh(), watch()), 5000);
  };
  return events;
}

// A browser allows a site only six connections, so a tab that nobody looks at holds none.
let stream = null;
function watch() {
  stream?.close();
  stream = document.hidden ? null : listen();
}

document.addEventListener("submit", async (event) => {
  const form = event.target, button = event.submitter;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.ariaBusy || (button?.dataset.confirm && !confirm(button.dataset.confirm))) return;
  const body = {};
  for (const field of all("input, select, textarea", form).concat(button?.name ? [button] : [])) {
    body[field.name] = field.type === "checkbox" ? field.checked : "number" in field.dataset ? Number(field.value) : field.value;
    if (field.type === "number" && field.value === "") delete body[field.name];
    if ("flag" in field.dataset) body[field.name] = field.value === "true";
  }
  form.ariaBusy = "true";
  const request = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch("/api/v1" + form.dataset.api, request).then((it) => it.json()).catch(() => ({ error: "The daemon does not answer. Try again." }));
  const now = document.getElementById(form.id) ?? form;
  [form.ariaBusy, now.querySelector(".error").textContent] = [null, reply.error ?? ""];
  if (reply.error) return;
  if ("opens" in form.dataset) return location.assign("/features/" + reply.id);
  if ("home" in form.dataset) return location.assign("/");
  now.reset();
  refresh();
});

document.addEventListener("visibilitychange", watch);
// A running step's transcript grows without an event, and so do pauses and spend.
let beats = 0;
setInterval(() => (stale || document.querySelector("[data-running]") || ++beats % 2 === 0) && refresh(), 2000);
showLocalTimes();
watch();
