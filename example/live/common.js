"use strict";
// Text, tables and calls to the shop. What comes from the server goes into the page as text, never as markup.

const $ = (id) => document.getElementById(id);
const number = (n) => Math.round(n).toLocaleString("en");
const count = (n, one, many = one + "s") => `${number(n)} ${n === 1 ? one : many}`;
const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// say leaves an unchanged text alone, or a screen reader would read it out again.
function say(node, text, bad = false) {
  if (node.textContent !== text) node.textContent = text;
  node.classList.toggle("error", bad);
}

// fill gives each cell the class of its column's heading.
function fill(body, rows, whenEmpty) {
  const headings = body.parentElement.tHead.rows[0].cells;
  body.replaceChildren();
  for (const cells of rows) {
    const row = body.insertRow();
    cells.forEach((content, i) => Object.assign(row.insertCell(), { className: headings[i].className }).append(content));
  }
  if (rows.length === 0) Object.assign(body.insertRow().insertCell(), { colSpan: headings.length, className: "hint", textContent: whenEmpty });
}

// sentence turns "body: blacklist: the subject is empty" into "The subject is empty."
function sentence(detail) {
  const text = detail.replace(/^((body|blacklist): )+/, "");
  return text[0].toUpperCase() + text.slice(1) + ".";
}

const NOT_ANSWERING = "The shop is not answering.";

// api calls an admin route. Its errors are sentences to show, and a refusal has its status as the cause.
// A change that Redis lacks so far is no error, and its result is marked as onlyHere.
async function api(method, path, { body, seconds = 3 } = {}) {
  const token = sessionStorage.getItem("token") ?? "";
  const bytes = String.fromCharCode(...new TextEncoder().encode(token)); // a header holds bytes, not letters
  let response = { status: 401 };
  let text;
  try {
    if (!/\p{Cc}/u.test(token) && bytes.length < 4096) {
      const headers = { Authorization: "Bearer " + bytes };
      response = await fetch("/admin" + path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(seconds * 1000) });
      text = await response.text();
    }
  } catch {
    throw new Error(method === "GET" ? NOT_ANSWERING : "The shop is not answering, so this may or may not have been done.");
  }
  if (response.status === 401) {
    if (sessionStorage.getItem("token") === token) sessionStorage.removeItem("token");
    throw new Error("That token is wrong.");
  }
  const result = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok) return result;
  if (result?.on_this_instance) return { ...result.on_this_instance, onlyHere: true };
  const message = result?.detail ? sentence(result.detail) : `The shop could not do that (status ${response.status}).`;
  throw new Error(message, { cause: response.status });
}

// action returns a handler that runs work, one at a time, and shows the sentence that it returns or throws.
// It marks the buttons of an area as busy without disabling them, which would lose the keyboard's focus.
function action(area, message, work) {
  return async (event) => {
    event.preventDefault();
    if (area.ariaBusy === "true") return;
    area.ariaBusy = "true";
    try {
      say(message, await work(event.currentTarget));
    } catch (error) {
      say(message, error.message, true);
    }
    area.ariaBusy = "false";
  };
}

// The second click of a double click does nothing, whatever has moved under it. Only paging may be that quick.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button:not(nav *)")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);
