// The layers, the lookups, the hot keys, the queries and the bursts.

const layerRows = [...$("layers").rows];

const MISS_REASONS = {
  first: "first read",
  expired: "expired",
  invalidated: "invalidated",
  evicted: "evicted",
  unavailable: "Redis unavailable",
  uncacheable: "could not be kept",
};

// largestFirst turns [name, count] pairs into "name 5, other 2", without those of 0.
function largestFirst(pairs) {
  return pairs.filter(([, n]) => n > 0).sort((a, b) => b[1] - a[1]).map(([name, n]) => `${name}\u00a0${number(n)}`).join(", ");
}

function showLayers({ layers, requests, db_queries, guard }) {
  for (const row of layerRows) {
    const answered = layers[row.dataset.layer] ?? 0;
    say(row.cells[1], number(answered));
    row.style.setProperty("--share", (100 * answered) / Math.max(requests, 1) + "%");
  }
  say($("layer-queries"), number(db_queries));
  say($("all-requests"), number(requests));
  say($("all-queries"), number(db_queries));
  say($("shed-limit"), count(guard.shedding.limit, "search", "searches"));
}

// whyNotHits takes the figures of a lookup or of a query.
function whyNotHits({ miss_reasons, invalidated_by, uncached }) {
  const tables = Object.keys(invalidated_by ?? {}).filter((table) => table !== "*").join(" or ");
  const names = { ...MISS_REASONS, ...(tables && { invalidated: `invalidated (${tables})` }) };
  const misses = Object.entries(miss_reasons).map(([reason, n]) => [names[reason], n]);
  return largestFirst([...misses, ...Object.entries(uncached ?? {})]);
}

function showLookups(lookups) {
  fill($("lookups"), Object.entries(lookups).filter(([name]) => name !== "(scope)").map(([name, lookup]) => {
    const hits = sum([lookup.hits, lookup.stale_hits, lookup.near_hits, lookup.null_hits, lookup.filtered]);
    const reads = hits + lookup.misses;
    const rate = reads === 0 ? "–" : (Math.floor((1000 * hits) / reads) / 10).toFixed(1) + "%"; // 100% only if none missed
    return [name, number(reads), rate, whyNotHits(lookup)];
  }));
}

function showQueries(queries) {
  const time = (ns) => (ns < 1e7 ? (ns / 1e6).toFixed(1) : number(ns / 1e6)) + "\u00a0ms";
  fill($("queries"), queries.slice(0, 5).map((query) => {
    const lines = query.callers.map((caller) => caller.split("/").pop()).join(", ");
    const about = element("div", { textContent: query.sql || query.lookup });
    about.append(element("p", { className: "hint", textContent: `${lines}; tables: ${query.tables.join(", ")}` }));
    return [about, time(query.database_time_ns), time(query.saved_time_ns), number(query.hits), whyNotHits(query)];
  }), "Nothing has been read yet.");
}

function showHotKeys(lookups) {
  const keys = Object.entries(lookups).flatMap(([name, lookup]) => lookup.hot_keys.map((hot) => ({ name, ...hot })));
  keys.sort((a, b) => b.count - a.count);
  fill($("hot-keys"), keys.slice(0, 5).map((hot) => [hot.name, hot.key, number(hot.count)]), "No key is hot.");
}

const runBurst = action($("bursts"), $("burst-result"), async (button) => {
  say($("burst-result"), "Running…");
  const result = await api("POST", "/bursts/" + button.dataset.burst, { seconds: 20 });
  const layers = layerRows.map((row) => [row.querySelector("b").textContent, result.layers[row.dataset.layer]]);
  return `${button.textContent}: ${count(result.requests, "request")} cost ${count(result.db_queries, "database query", "database queries")}. ` +
    `Answered by: ${largestFirst(layers)}. Of these requests ${number(result.failed)} failed, and 99% took at most ${(result.p99_ns / 1e6).toFixed(1)}\u00a0ms.`;
});
for (const button of $("bursts").querySelectorAll("button")) button.onclick = runBurst;
