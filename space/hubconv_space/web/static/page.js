// Keeps the page and its address in step with the form, and follows a job. The server writes all the HTML.
import { morph } from "./morph.js";

const TYPING_MS = 400;
const FOLLOWING_MS = 1000;
const RETRY_MS = 2000;
const HUB = "https://huggingface.co";
const TOKEN = /\bhf_(oauth_[\w.-]{20,}|[A-Za-z0-9]{30,})/g;

const page = document.getElementById("page");
const trouble = document.getElementById("trouble");
let timer;
let request = new AbortController();

// Gives the address with the form's present values. A field that is not on show keeps its own.
function currentState() {
  const state = new URLSearchParams(page.dataset.address);
  const controls = [...(document.getElementById("choices")?.elements ?? [])];
  const given = controls.filter((control) => control.name && !control.hasAttribute("data-implied"));
  for (const control of given) state.delete(control.name);
  for (const control of given) {
    const isUnticked = control.matches("[type=checkbox], [type=radio]") && !control.checked;
    if (control.value && !isUnticked) state.append(control.name, control.value);
  }
  return state;
}

function showInAddress(query) {
  const queryString = query ? `?${query}` : "";
  history.replaceState(null, "", `/${queryString}`);
  // On the Hub, the address that the visitor sees and reloads is that of the page around ours.
  if (parent !== window) parent.postMessage({ queryString }, HUB);
}

function say(sentence) {
  trouble.textContent = sentence;
  trouble.hidden = !sentence;
}

// Asks for a newer page after a delay, in place of any that was asked for before.
function refresh(delay, fields) {
  clearTimeout(timer);
  request.abort();
  request = new AbortController();
  const { signal } = request;
  timer = setTimeout(async () => {
    try {
      const body = new URLSearchParams({ ...fields, state: currentState() });
      const response = await fetch("/view", { method: "POST", body, signal });
      const text = await response.text();
      // A proxy answers so while the server restarts.
      if (response.status > 500) throw new Error(text);
      if (response.ok) show(text);
      else say(response.status === 413 ? "The form holds too much. Shorten its lists." : text);
    } catch {
      if (signal.aborted) return;
      say("The server does not answer. Trying again… A job that is running goes on.");
      refresh(RETRY_MS, fields);
    }
  }, delay);
}

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  morph(page, fresh.getElementById("page"));
  document.title = fresh.title;
  if (!trouble.dataset.untilInput) say("");
  goOn();
}

function goOn() {
  showInAddress(page.dataset.address);
  addCopyButtons();
  if (page.dataset.next) refresh(0, { depth: page.dataset.next });
  if (page.hasAttribute("data-follow")) refresh(FOLLOWING_MS, {});
}

function addCopyButtons() {
  for (const block of page.querySelectorAll("pre:not(:has(button))")) {
    const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Copy" });
    button.addEventListener("click", async () => {
      await navigator.clipboard.writeText(block.querySelector("code").textContent.trim());
      button.textContent = "Copied";
    });
    block.append(button);
  }
}

function markAsBusy(what) {
  // A model that is still being looked up stays hidden.
  if (page.dataset.busy !== "model") page.dataset.busy = what;
  document.getElementById("convert")?.setAttribute("disabled", "");
}

// Takes a token out of a field, where it would end up in the address and the browser's history.
function removeTokens(control) {
  const cleaned = control.value.replace(TOKEN, "");
  const hadToken = cleaned !== control.value;
  if (hadToken) control.value = cleaned;
  trouble.dataset.untilInput = hadToken ? "yes" : "";
  say(hadToken ? "That held a token, which the page has removed. Sign in at the top of the page." : "");
}

function onInput(control) {
  removeTokens(control);
  for (const each of control.form.querySelectorAll(`[name="${control.name}"]`)) each.removeAttribute("data-implied");
  for (const each of page.querySelectorAll("[data-until-input]")) each.remove();
  // From here on, the form is no longer that of a job or of a sign-in.
  const state = currentState();
  state.delete("job");
  state.delete("notice");
  page.dataset.address = state;
  showInAddress(String(state));
  markAsBusy(control.name === "source" ? "model" : "plan");
  refresh(control.matches("[type=text], textarea") ? TYPING_MS : 0, {});
}

function lookUpAfresh() {
  markAsBusy("plan");
  refresh(0, { afresh: "yes" });
}

page.addEventListener("input", ({ target }) => {
  if (target.form?.id === "choices") onInput(target);
  if (target.id === "confirmed") {
    document.getElementById("convert").disabled = !target.checked || "busy" in page.dataset;
  }
});

page.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("#choices input")) {
    event.preventDefault();
    lookUpAfresh();
  }
});

page.addEventListener("click", ({ target }) => {
  if (target.matches("[data-retry]")) lookUpAfresh();
});

// Signing in and out comes back to the form as it is now.
document.getElementById("account").addEventListener("formdata", ({ formData }) => {
  const state = currentState();
  state.delete("notice");
  formData.set("state", state);
});

goOn();
