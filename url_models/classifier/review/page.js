"use strict";
// Corrections in a review page. Users' text is only ever set as text.
const { heading, classes, multiLabel, items } = JSON.parse(document.getElementById("state").textContent);
const cards = [...document.querySelectorAll("figure[data-item]")];
const cardsOfItem = items.map(() => []);
const changes = new Map(); // from an item's number to its new labels, or to DROPPED
const DROPPED = null;
let isSaved = true;

const numberOf = (card) => Number(card.dataset.item);
const labelsOf = (number) => changes.get(number) ?? items[number].labels ?? [];
const knownLabels = () => [...new Set([...classes, ...[...changes.values()].flatMap((labels) => labels ?? [])])];
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

// `labels` is a list, DROPPED, or undefined to undo.
function change(number, labels) {
  const old = items[number].labels;
  const isAsBefore = labels && old && labels.length === old.length && labels.every((label) => old.includes(label));
  if (labels === undefined || isAsBefore || (labels === DROPPED && !old)) changes.delete(number);
  else changes.set(number, labels);
  if (labels !== DROPPED) {
    // True copies are one example to the classifier, so they can't have two labels.
    items.forEach((item, other) => {
      if (other === number || item.key !== items[number].key || changes.get(other) === DROPPED) return;
      changes.delete(other);
      cardsOfItem[other].forEach(draw);
    });
  }
  isSaved = false;
  cardsOfItem[number].forEach(draw);
  drawStatus();
}

function give(number, label) {
  change(number, multiLabel ? [...new Set([...labelsOf(number), label])] : [label]);
}

function draw(card) {
  const number = numberOf(card), old = items[number].labels, now = labelsOf(number);
  const isChanged = changes.has(number), isDropped = changes.get(number) === DROPPED;
  const parts = isChanged && old ? [element("s", old.join(", ") || "no label")] : [];
  for (const label of isDropped ? [] : now) {
    const part = element(multiLabel ? "button" : "span", multiLabel ? `${label} ×` : label);
    if (multiLabel) part.onclick = () => (change(number, now.filter((other) => other !== label)), card.focus());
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
  document.getElementById("status").textContent = changes.size ? `${count}, ${isSaved ? "saved" : "not saved"}` : "";
  document.getElementById("save").disabled = !changes.size;
}

function move(card, step) {
  const shown = cards.filter((other) => !other.closest("details:not([open])"));
  (shown[shown.indexOf(card) + step] ?? card ?? shown[0])?.focus();
}

function accept(card) {
  const suggestion = card.querySelector(".accept");
  if (suggestion) change(numberOf(card), JSON.parse(suggestion.dataset.labels));
}

// Completes a known label as it is typed. Backspace takes the completion away, for a new label that starts alike.
function complete(input) {
  const typed = input.value.toLowerCase();
  const found = knownLabels().filter((label) => label.toLowerCase().startsWith(typed));
  if (!typed || !found.length || input.selectionEnd < input.value.length) return;
  input.value += found.reduce((best, label) => (label.length < best.length ? label : best)).slice(typed.length);
  input.setSelectionRange(typed.length, input.value.length);
}

function takeTyped(card, input) {
  const typed = input.value.normalize().trim(), known = knownLabels();
  input.value = "";
  if (!typed) return;
  const label = known.includes(typed) ? typed : known.find((other) => other.toLowerCase() === typed.toLowerCase());
  give(numberOf(card), label ?? typed);
}

function onCardKey(card, event) {
  const number = numberOf(card), { key } = event;
  if (key === "Enter") accept(card), move(card, 1);
  else if (key === "Escape") change(number, undefined);
  else if (key === "Delete" || key === "Backspace") change(number, changes.get(number) === DROPPED ? undefined : DROPPED);
  else if (key.length === 1 && key !== " ") return card.querySelector("input").focus(); // which then gets the letter
  else return;
  event.preventDefault();
}

function addControls(card) {
  const number = numberOf(card), controls = document.getElementById("controls").content.cloneNode(true);
  const select = controls.querySelector("select"), input = controls.querySelector("input");
  const onClick = (name, act) => card.querySelector(name)?.addEventListener("click", () => (act(), card.focus()));
  card.querySelector("figcaption").insertBefore(controls, card.querySelector("small"));
  onClick(".accept", () => accept(card));
  onClick(".none", () => change(number, []));
  onClick(".drop", () => change(number, DROPPED));
  onClick(".undo", () => change(number, undefined));
  // A list for every card at once would be cards × classes elements.
  select.onpointerdown = select.onfocus = () => {
    const labels = knownLabels();
    if (select.length === 1 + labels.length && select.lastChild.value === labels.at(-1)) return;
    select.length = 1;
    select.append(...labels.map((label) => new Option(label, label)));
  };
  select.onchange = () => (give(number, select.value), (select.value = ""), card.focus());
  input.oninput = (event) => event.inputType === "insertText" && complete(input);
  input.onblur = () => takeTyped(card, input);
  input.onkeydown = ({ key, isComposing }) => {
    if (key === "Escape") input.value = "";
    if (!isComposing && (key === "Enter" || key === "Escape")) move(card, key === "Enter" && !multiLabel ? 1 : 0);
  };
  card.onkeydown = (event) => {
    if (event.target === card && !event.ctrlKey && !event.metaKey && !event.altKey) onCardKey(card, event);
  };
  cardsOfItem[number].push(card);
  draw(card);
}

// A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it.
function cell(text) {
  const isFormula = /^(\s*[=+\-@]|[\t\r])/.test(text) && !/^-\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function save() {
  document.activeElement.closest("figure")?.focus(); // so that a label that is being typed counts
  if (!changes.size) return;
  const rows = [...changes].flatMap(([number, labels]) => {
    const { name, key } = items[number], action = labels === DROPPED ? "drop" : "label";
    return (labels?.length ? labels : [""]).map((label) => [name, label, action, key].map(cell));
  });
  const text = "\ufeff" + [heading, ...rows].map((row) => row.join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "corrections.csv" }).click();
  isSaved = true;
  drawStatus();
}

cards.forEach(addControls);
document.getElementById("save").onclick = save;
document.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key], isCommand = event.ctrlKey || event.metaKey;
  if (isCommand && event.key.toLowerCase() === "s") save();
  else if (step && !isCommand && !event.altKey && !event.target.matches("input, select")) move(event.target.closest("figure"), step);
  else return;
  event.preventDefault();
};
window.onbeforeunload = (event) => {
  if (changes.size && !isSaved) event.preventDefault();
};
