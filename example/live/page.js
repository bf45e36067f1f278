"use strict";
// Everything that comes from the server goes into the page as text nodes, never as markup.

const SECONDS = 60;
const $ = (id) => document.getElementById(id);
const number = (n) => Math.round(n).toLocaleString("en");
const sum = (items, field) => Object.values(items).reduce((total, item) => total + item[field], 0);

const rates = [];
let previous = null;
let shownBans = "";

async function api(method, path, body) {
  const response = await fetch("/admin" + path, {
    method,
    headers: { Authorization: "Bearer " + sessionStorage.getItem("token") },
    body: body && JSON.stringify(body),
  });
  const result = response.status === 204 ? null : await response.json();
  if (response.status === 401) {
    sessionStorage.removeItem("token");
    throw new Error("That token is wrong.");
  }
  if (!response.ok) throw new Error(result.detail);
  return result;
}

function fill(body, rows, whenEmpty) {
  body.replaceChildren();
  for (const cells of rows) {
    const row = body.insertRow();
    for (const content of cells) row.insertCell().append(content);
  }
  if (rows.length === 0) Object.assign(body.insertRow().insertCell(), { colSpan: 4, className: "empty", textContent: whenEmpty });
}

function drawChart() {
  const canvas = $("chart");
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  pen.scale(devicePixelRatio, devicePixelRatio);

  const highest = Math.max(10, ...rates.flatMap((rate) => [rate.requests, rate.queries]));
  const step = 10 ** Math.floor(Math.log10(highest / 2)) * 2;
  const top = Math.ceil(highest / step) * step;
  const left = 48;
  const x = (age) => width - 2 - (age / SECONDS) * (width - left - 2);
  const y = (value) => height - 22 - (value / top) * (height - 32);

  pen.font = "12px system-ui, sans-serif";
  pen.fillStyle = style.color;
  pen.textAlign = "right";
  for (const value of [0, top / 2, top]) {
    pen.fillText(number(value), left - 8, y(value) + 4);
    pen.globalAlpha = 0.25;
    pen.fillRect(left, y(value), width - left, 1);
    pen.globalAlpha = 1;
  }
  pen.fillText("now", width, height - 4);
  pen.textAlign = "left";
  pen.fillText("a minute ago", left, height - 4);

  pen.lineWidth = 2;
  pen.lineJoin = "round";
  for (const series of ["requests", "queries"]) {
    pen.strokeStyle = style.getPropertyValue("--" + series);
    pen.beginPath();
    for (const rate of rates) pen.lineTo(x((previous.at - rate.at) / 1000), y(rate[series]));
    pen.stroke();
  }
}

function showRates(stats) {
  const now = { at: performance.now(), requests: stats.requests, queries: stats.db_queries };
  if (previous) {
    const perSecond = (field) => Math.max(0, now[field] - previous[field]) / ((now.at - previous.at) / 1000);
    rates.push({ at: now.at, requests: perSecond("requests"), queries: perSecond("queries") });
    $("request-rate").textContent = number(rates.at(-1).requests);
    $("query-rate").textContent = number(rates.at(-1).queries);
  }
  previous = now;
  while (rates.length > 0 && now.at - rates[0].at > SECONDS * 1000) rates.shift();
  drawChart();
}

function showLayers({ guard, cache: { lookups } }) {
  const layers = [
    ["Ban", guard.refused_by_ban],
    ["Limit", sum(guard.rules, "refused")],
    ["Filter", sum(lookups, "filtered")],
    ["Null marker", sum(lookups, "null_hits")],
    ["Near cache", sum(lookups, "near_hits")],
    ["Store", sum(lookups, "hits") + sum(lookups, "stale_hits")],
    ["Database", sum(lookups, "misses")],
  ];
  const most = Math.max(1, ...layers.map(([, count]) => count));
  fill($("layers"), layers.map(([name, count]) => {
    const bar = Object.assign(document.createElement("div"), { className: "bar" });
    bar.style.width = (100 * count) / most + "%";
    return [name, bar, number(count)];
  }));
}

function showHotKeys(lookups) {
  const keys = Object.entries(lookups).flatMap(([name, lookup]) => lookup.hot_keys.map((hot) => ({ name, ...hot })));
  keys.sort((a, b) => b.count - a.count);
  fill($("hot-keys"), keys.slice(0, 6).map((hot) => [hot.name, hot.key, number(hot.count)]), "No key is hot.");
}

async function showBans() {
  const { bans, next } = await api("GET", "/bans?limit=50");
  $("ban-count").textContent = next ? "The first 50 are shown." : "";
  if (shownBans === JSON.stringify(bans)) return; // a redraw would take the button from under a click
  shownBans = JSON.stringify(bans);
  fill($("bans"), bans.map((ban) => {
    const unban = Object.assign(document.createElement("button"), { textContent: "Unban" });
    unban.onclick = () => changeBans("DELETE", "/bans?subject=" + encodeURIComponent(ban.subject));
    const reason = ban.source ? "imported from " + ban.source : ban.reason;
    return [ban.subject, reason, ban.until ? new Date(ban.until).toLocaleString() : "never", unban];
  }), "Nobody is banned.");
}

async function changeBans(method, path, body) {
  try {
    await api(method, path, body);
    $("ban-error").textContent = "";
    await showBans();
    return true;
  } catch (error) {
    $("ban-error").textContent = error.message;
    return false;
  }
}

function setStatus(text, bad) {
  Object.assign($("status"), { textContent: text, className: bad ? "error" : "" });
}

async function refresh() {
  if (sessionStorage.getItem("token")) {
    try {
      const stats = await api("GET", "/stats");
      $("dashboard").hidden = false;
      showRates(stats);
      showLayers(stats);
      showHotKeys(stats.cache.lookups);
      await showBans();
      const totals = `${number(stats.requests)} requests, ${number(stats.db_queries)} database queries`;
      setStatus(stats.cache.degraded ? "Working without Redis. " + totals : totals, stats.cache.degraded);
    } catch (error) {
      setStatus(error instanceof TypeError ? "The shop does not answer." : error.message, true);
    }
  }
  const signedIn = Boolean(sessionStorage.getItem("token"));
  $("login").hidden = signedIn;
  $("dashboard").hidden ||= !signedIn;
  setTimeout(refresh, 500);
}

async function runBurst(button) {
  const buttons = $("bursts").querySelectorAll("button");
  for (const each of buttons) each.disabled = true;
  $("burst-result").textContent = "Running…";
  try {
    const result = await api("POST", "/bursts/" + button.dataset.burst);
    $("burst-result").textContent = `${number(result.requests)} requests, ${number(result.refused)} refused, ` +
      `${number(result.failed)} failed, p99 ${(result.p99_ns / 1e6).toFixed(1)} ms`;
  } catch (error) {
    $("burst-result").textContent = error.message;
  }
  for (const each of buttons) each.disabled = false;
}

// The token travels in the fragment, which is never sent, and then leaves the address bar.
function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

for (const button of $("bursts").querySelectorAll("button")) button.onclick = () => runBurst(button);
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.elements.token.value.trim());
};
$("ban").onsubmit = async (event) => {
  event.preventDefault();
  if (await changeBans("POST", "/bans", Object.fromEntries(new FormData(event.target)))) event.target.reset();
};
addEventListener("hashchange", takeTokenFromLink);
takeTokenFromLink();
refresh();
