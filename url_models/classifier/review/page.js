"use strict";
// Corrections in a review page. Users' text is only ever set as text.
const { identity, heading, classes, multiLabel, refused, items } = JSON.parse(document.getElementById("state").textContent);
const cards = [...document.querySelectorAll("figure[data-item]")];
const cardsOfItem = items.map(() => []);
const copiesOfKey = new Map(items.map(({ key }) => [key, []])); // the numbers of the items that are true copies
items.forEach(({ key }, number) => copiesOfKey.get(key).push(number));
const DROPPED = null, STORED = `url-models review ${identity}`;
const changes = new Map(inStorage(() => JSON.parse(localStorage.getItem(STORED)))); // an item's new labels, or DROPPED
let progress = "kept from before";

const numberOf = (card) => Number(card.dataset.item);
const labelsOf = (number) => changes.get(number) ?? items[number].labels ?? [];
const knownLabels = () => [...new Set([...classes, ...[...changes.values()].flatMap((labels) => labels ?? [])])];
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

// A browser may forbid storage to a page from disk. The warning on leaving is then all that keeps the work.
function inStorage(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

// `labels` is a list, DROPPED, or undefined to undo.
function change(number, labels) {
  // True copies are one example to the classifier, so they share their labels. Each is dropped alone.
  const isAlone = labels === DROPPED || (labels === undefined && changes.get(number) === DROPPED);
  for (const copy of isAlone ? [number] : copiesOfKey.get(items[number].key)) {
    if (copy !== number && changes.get(copy) === DROPPED) continue;
    const old = items[copy].labels;
    const isAsBefore = labels && old && labels.length === old.length && labels.every((label) => old.includes(label));
    if (labels === undefined || isAsBefore || (labels === DROPPED && !old)) changes.delete(copy);
    else changes.set(copy, labels);
    cardsOfItem[copy].forEach(draw);
  }
  store();
}

function store() {
  inStorage(() => (changes.size ? localStorage.setItem(STORED, JSON.stringify([...changes])) : localStorage.removeItem(STORED)));
  progress = "not saved";
  drawStatus();
}

function give(number, label) {
  change(number, multiLabel ? [...new Set([...labelsOf(number), label])] : [label]);
}

// The second click of a double one would land on whatever has taken the button's place.
function onClick(card, button, act) {
  button?.addEventListener("click", ({ detail }) => (detail < 2 && act(), card.focus()));
}

function draw(card) {
  const number = numberOf(card), old = items[number].labels, now = labelsOf(number);
  const isChanged = changes.has(number), isDropped = changes.get(number) === DROPPED;
  const parts = isChanged && old ? [element("s", old.join(", ") || "no label")] : [];
  for (const label of isDropped ? [] : now) {
    const part = element(multiLabel ? "button" : "span", multiLabel ? `${label} ×` : label);
    if (multiLabel) onClick(card, part, () => change(number, now.filter((other) => other !== label)));
    parts.push(part, ...(classes.includes(label) ? [] : [element("i", " new class")]));
  }
  if (isDropped || !now.length) parts.push(element("i", isDropped ? "dropped" : old || isChanged ? "no label" : "unlabelled"));
  card.querySelector(".labels").replaceChildren(...parts);
  card.className = isDropped ? "dropped" : isChanged ? "changed" : "";
  card.querySelector(".drop").hidden = isChanged || !old;
  card.querySelector(".undo").hidden = !isChanged;
}

function drawStatus() {
  const count = `${changes.size} change${changes.size === 1 ? "" : "s"}`;
  document.getElementById("status").textContent = changes.size ? `${count}, ${progress}` : "";
  document.getElementById("save").disabled = document.getElementById("discard").hidden = !changes.size;
}

// Goes to the next card after any element, or the last one before it.
function move(from, step) {
  const shown = cards.filter((card) => !card.closest("[hidden], details:not([open])"));
  const side = step > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const beyond = shown.filter((card) => from.compareDocumentPosition(card) & side);
  (beyond.at(step > 0 ? 0 : -1) ?? from).focus();
}

function accept(card) {
  const suggestion = card.querySelector(".accept");
  if (suggestion) change(numberOf(card), JSON.parse(suggestion.dataset.labels));
}

// Labels that are alike in this form would be refused side by side.
function loosely(label) {
  const isNumber = /^[+-]?\d+([.,]\d+)?$/.test(label);
  return isNumber ? String(Number(label.replace(",", "."))) : label.toUpperCase().toLowerCase().replace(/[\s_-]+/g, " ");
}

const typedIn = (input) => input.value.replace(/[\u200b\u2060\ufeff]/g, "").normalize().replace(/\s+/g, " ").trim();
const asKnown = (typed) => knownLabels().find((label) => label === typed) ?? knownLabels().find((label) => loosely(label) === loosely(typed));
const completionOf = (typed) =>
  knownLabels().filter((label) => typed && loosely(label).startsWith(loosely(typed))).sort((a, b) => a.length - b.length)[0];

function hint(card, text = "") {
  card.querySelector(".hint").textContent = text;
}

// Gives the typed label, unless `add` would refuse it. Says whether the box is now empty.
function takeTyped(card, input) {
  const typed = typedIn(input), known = asKnown(typed);
  const rule = typed && known === undefined && refused.find(({ pattern }) => new RegExp(pattern).test(typed));
  hint(card, rule ? rule.reason : "");
  if (rule) return false;
  input.value = "";
  if (typed) give(numberOf(card), known ?? typed);
  return true;
}

function onTypingKey(card, input, event) {
  const typed = typedIn(input), completion = completionOf(typed);
  if (event.key === "Tab" && completion && completion !== typed) (input.value = completion), hint(card);
  else if (event.key === "Escape") (input.value = ""), hint(card), card.focus();
  else if (event.key === "Enter") takeTyped(card, input) && (multiLabel ? card.focus() : move(card, 1));
  else return;
  event.preventDefault();
}

function onCardKey(card, event) {
  const number = numberOf(card), { key } = event;
  if (key === "Enter") changes.has(number) || accept(card), move(card, 1);
  else if (key === "Escape") change(number, undefined);
  else if (key === "Delete") change(number, DROPPED);
  else if (key.length === 1 && key !== " ") return card.querySelector("input").focus(); // which then gets the letter
  else return;
  event.preventDefault();
}

function addControls(card) {
  const number = numberOf(card), controls = document.getElementById("controls").content.cloneNode(true);
  const select = controls.querySelector("select"), input = controls.querySelector("input");
  card.querySelector("figcaption").insertBefore(controls, card.querySelector("small"));
  onClick(card, card.querySelector(".accept"), () => accept(card));
  onClick(card, card.querySelector(".none"), () => change(number, []));
  onClick(card, card.querySelector(".drop"), () => ((input.value = ""), hint(card), change(number, DROPPED)));
  onClick(card, card.querySelector(".undo"), () => change(number, undefined));
  // A list for every card at once would be cards × classes elements.
  select.onpointerdown = select.onfocus = () => {
    const labels = knownLabels();
    if (select.length === 1 + labels.length && select.lastChild.value === labels.at(-1)) return;
    select.length = 1;
    select.append(...labels.map((label) => new Option(label, label)));
  };
  select.onchange = () => (give(number, select.value), (select.value = ""), card.focus());
  input.oninput = () => {
    const completion = completionOf(typedIn(input));
    hint(card, input.value && (completion ? `Tab: ${completion}` : "Enter makes a new class"));
  };
  input.onkeydown = (event) => void (event.isComposing || onTypingKey(card, input, event));
  card.onkeydown = (event) => {
    if (event.target === card && !event.ctrlKey && !event.metaKey && !event.altKey) onCardKey(card, event);
  };
  cardsOfItem[number].push(card);
  draw(card);
}

function filter() {
  const words = document.getElementById("search").value.toLowerCase(), wanted = document.getElementById("class").value;
  for (const card of cards) {
    const { name, labels } = items[numberOf(card)], suggested = card.querySelector(".accept")?.dataset.labels;
    const own = [...(labels ?? JSON.parse(suggested ?? "[]")), ...labelsOf(numberOf(card))];
    card.hidden = ![name, ...own].join(" ").toLowerCase().includes(words) || (wanted !== "" && !own.includes(wanted));
  }
  if (words || wanted) document.querySelector("details")?.setAttribute("open", "");
}

// A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it.
function cell(text) {
  const isFormula = /^'*(\s*[=+\-@]|[\t\r])/.test(text) && !/^-\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function save() {
  for (const card of cards) {
    const input = card.querySelector("input"), typed = typedIn(input);
    if (asKnown(typed) !== undefined) takeTyped(card, input);
    else if (typed) { // which may be half a word
      card.hidden = false;
      card.closest("details")?.setAttribute("open", "");
      hint(card, "Not saved yet. Enter gives this label, and Esc clears it");
      return input.focus();
    }
  }
  if (!changes.size) return;
  const rows = [...changes].flatMap(([number, labels]) => {
    const { name, key } = items[number], action = labels === DROPPED ? "drop" : "label";
    return (labels?.length ? labels : [""]).map((label) => [name, label, action, key].map(cell));
  });
  const text = "\ufeff" + [heading, ...rows].map((row) => row.join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "corrections.csv" }).click();
  progress = "download started"; // a page can't tell whether it was finished, so the changes stay in storage
  drawStatus();
}

cards.forEach(addControls);
drawStatus();
document.getElementById("class").append(...classes.map((label) => new Option(label, label)));
document.getElementById("search").oninput = document.getElementById("class").onchange = filter;
document.getElementById("save").onclick = save;
document.getElementById("discard").onclick = () => {
  if (confirm("Undo every change?")) changes.clear(), cards.forEach(draw), store();
};
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key], isCommand = event.ctrlKey || event.metaKey;
  if (isCommand && event.key.toLowerCase() === "s") save();
  else if (step && !isCommand && !event.altKey && !event.target.matches("input, select")) move(event.target.closest("figure") ?? event.target, step);
  else return;
  event.preventDefault();
};
window.onbeforeunload = (event) => {
  if (changes.size && progress === "not saved") event.preventDefault();
};
