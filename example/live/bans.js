// Finding, making and lifting bans.

const PAGE_SIZE = 20;

let view = { filter: {}, cursors: [""] }; // the cursors of the pages so far, the shown one last
let shown = { bans: [] };
let steadyUntil = 0;

const reasonOf = (ban) => (ban.source ? "imported from " + ban.source : ban.reason);
const endOf = (ban) => (ban.until ? new Date(ban.until).toLocaleString() : "never");
const describe = (ban) => (ban.until ? "until " + endOf(ban) : "for good") + (reasonOf(ban) && ` (${reasonOf(ban)})`);
const fieldsOf = (form) => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
const search = (query) => api("GET", "/bans?" + new URLSearchParams(query));
const pageBefore = ({ filter, cursors }) => ({ filter, cursors: cursors.slice(0, -1) });
const redisNote = (result) => (result?.onlyHere ? " That holds on this instance, and reaches the others when Redis is back." : "");

// pageOf returns a view's page, or the last one before it that still has bans. A search that is refused finds none.
async function pageOf(view) {
  try {
    const page = await search({ ...view.filter, limit: PAGE_SIZE, cursor: view.cursors.at(-1) });
    if (page.bans.length === 0 && view.cursors.length > 1) return pageOf(pageBefore(view));
    return { ...page, view };
  } catch (error) {
    if (error.cause !== 400) throw error;
    return { bans: [], total: 0, view, refusal: error };
  }
}

// bansOf returns the bans of exactly a subject, without those around it and inside it.
async function bansOf(subject) {
  const page = await search({ subject, limit: 1000 });
  return { exact: page.bans.filter((ban) => ban.subject === page.subject), allowlisted: page.allowlisted };
}

// The rows keep still while someone is aiming at one, or a click could lift another subject's ban.
function keepSteady() {
  steadyUntil = performance.now() + 1500;
}

function isAiming() {
  return performance.now() < steadyUntil || $("bans").querySelector("button:hover:not([aria-disabled])") !== null;
}

async function refreshBans() {
  if (shown.refusal) return;
  const asked = view;
  const page = await pageOf(asked);
  if (view === asked && !isAiming()) showBans(page);
}

async function goTo(next) {
  const page = await pageOf(next);
  showBans(page);
  if (page.refusal) throw page.refusal;
  return page.allowlisted ? `${page.subject} is on the allowlist, so no ban stops it.` : "";
}

function showBans(page) {
  view = page.view;
  const filtered = Object.values(view.filter).some(Boolean);
  const paged = page.next || view.cursors.length > 1;
  say($("ban-count"), count(page.total, "ban") + (filtered ? " found" : "") + (paged ? `, page ${view.cursors.length}` : ""));
  $("previous").ariaDisabled = view.cursors.length === 1;
  $("next").ariaDisabled = !page.next;
  const unchanged = page.bans.length > 0 && JSON.stringify(page.bans) === JSON.stringify(shown.bans);
  const focusedAt = [...$("bans").rows].findIndex((row) => row.contains(document.activeElement));
  const focused = shown.bans[focusedAt];
  shown = page;
  if (unchanged) return;

  const whenEmpty = filtered ? "No ban matches." : "Nobody is banned.";
  fill($("bans"), page.bans.map((ban) => [ban.subject, reasonOf(ban), endOf(ban), unbanButton(ban)]), whenEmpty);
  if (focusedAt >= 0) restoreFocus(focusedAt, focused);
}

// restoreFocus goes to the same ban's button. If that is gone it goes to the row in its place, where Enter does nothing.
function restoreFocus(at, ban) {
  const rows = $("bans").rows;
  const same = shown.bans.findIndex((other) => other.subject === ban?.subject && other.source === ban.source);
  const target = same >= 0 ? rows[same].querySelector("button") : Object.assign(rows[Math.min(at, rows.length - 1)], { tabIndex: -1 });
  target.focus({ preventScroll: true });
}

function unbanButton(ban) {
  const lift = action($("ban-card"), $("ban-message"), async () => {
    const all = (await bansOf(ban.subject)).exact;
    if (all.length > 1 && !confirm(`${ban.subject} is banned ${all.map(describe).join(", and ")}. Lift all of these?`)) return `${ban.subject} stays banned.`;
    const result = await api("DELETE", "/bans?" + new URLSearchParams({ subject: ban.subject }));
    keepSteady();
    ban.lifted = true; // so that the row is drawn again if the subject is banned anew
    Object.assign(button, { textContent: "Lifted", ariaLabel: "Lifted " + ban.subject, ariaDisabled: true, onclick: null });
    const wider = result?.still_banned_by;
    if (wider) throw new Error(`${ban.subject} is still banned: ${wider.subject} holds it, and is banned ${describe(wider)}.` + redisNote(result));
    return `${ban.subject} is no longer banned.` + redisNote(result);
  });
  const button = element("button", { textContent: "Unban", ariaLabel: "Unban " + ban.subject + (ban.source ? ", " + reasonOf(ban) : ""), onclick: lift });
  return button;
}

// addBan asks before it bans a very wide network, and returns null if the answer is no.
async function addBan(body) {
  try {
    return await api("POST", "/bans", { body });
  } catch (error) {
    if (error.cause !== 422) throw error;
    if (!confirm(`${body.subject} is a very wide network. Ban all of it?`)) return null;
    return api("POST", "/bans", { body: { ...body, allow_wide: true } });
  }
}

$("ban").onsubmit = action($("ban-card"), $("ban-message"), async (form) => {
  const body = fieldsOf(form);
  const found = await bansOf(body.subject);
  const permanent = found.exact.find((ban) => !ban.until && !ban.source);
  if (permanent && !confirm(`${permanent.subject} is already banned ${describe(permanent)}. Replace that ban?`)) {
    return `${permanent.subject} stays banned for good.`;
  }
  const ban = await addBan(body);
  if (!ban) return "Nothing was banned.";
  form.reset();
  return `${ban.subject} is banned ${describe(ban)}.` + (ban.replaced ? ` That replaces its ban ${describe(ban.replaced)}.` : "") +
    (found.allowlisted ? " It is on the allowlist, and passes all the same." : "") + redisNote(ban);
});

const navigate = (to) => action($("ban-card"), $("ban-message"), (target) => goTo(target.ariaDisabled === "true" ? { ...view } : to(target)));
$("search").onsubmit = navigate((form) => ({ filter: fieldsOf(form), cursors: [""] }));
$("next").onclick = navigate(() => ({ ...view, cursors: [...view.cursors, shown.next] }));
$("previous").onclick = navigate(() => pageBefore(view));
for (const type of ["pointermove", "pointerdown", "keydown"]) $("bans").addEventListener(type, keepSteady);
