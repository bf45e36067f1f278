// Signing in, and asking the shop for its figures twice a second.

let shopStarted = null;

async function refresh() {
  try {
    const stats = await api("GET", "/stats");
    if (stats.started !== shopStarted) startAfresh();
    shopStarted = stats.started;
    showSignedIn();
    showRates(stats);
    showLayers(stats);
    showLookups(stats.cache.lookups);
    showHotKeys(stats.cache.lookups);
    showQueries(stats.cache.queries);
    say($("totals"), `${count(stats.requests, "request")}, ${count(stats.db_queries, "database query", "database queries")}`);
    await refreshBans();
    say($("status"), stats.cache.degraded ? "The shop is working without Redis." : "", stats.cache.degraded);
    $("dashboard").classList.remove("stale");
    if ($("ban-message").textContent === NOT_ANSWERING) say($("ban-message"), "");
  } catch (error) {
    say($("status"), error.message, true);
    $("dashboard").classList.add("stale");
  }
}

// startAfresh drops what was true of the shop before it restarted.
function startAfresh() {
  view = { ...view, cursors: [""] };
  say($("ban-message"), "");
  say($("burst-result"), "");
}

function showSignedIn() {
  const hadFocus = $("login").contains(document.activeElement);
  $("login").hidden = true;
  $("dashboard").hidden = false;
  if (hadFocus) $("dashboard").focus({ preventScroll: true });
}

function showSignedOut() {
  $("dashboard").hidden = true;
  $("login").hidden = false;
  say($("totals"), "");
  $("login").elements.token.focus();
}

async function poll() {
  if (sessionStorage.getItem("token")) await refresh();
  if (!sessionStorage.getItem("token") && $("login").hidden) showSignedOut();
  setTimeout(poll, 500);
}

// The token travels in the fragment, which is never sent, and then leaves the address bar.
function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", fieldsOf(event.target).token);
  say($("status"), "");
  event.target.reset();
};
addEventListener("hashchange", takeTokenFromLink);
takeTokenFromLink();
poll();
