// Elements, numbers and addresses. The page's scripts are joined into one module.

const byId = (id) => document.getElementById(id);

/** An override of the writing direction in a pod's name would turn the rest of a message around. */
const inOrder = (text) => (typeof text === "string" ? text.replace(/[\u202a-\u202e\u2066-\u2069]/g, "\ufffd") : text);

/** Strings become text nodes, so nothing that a user named is ever read as markup. */
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value) made.setAttribute(name, name === "title" ? inOrder(value) : value);
  }
  made.append(...children.flat(2).filter(Boolean).map(inOrder));
  return made;
}

/** Changes only what differs, so that a refresh keeps the focus, a selection and any scrolling. */
function show(id, ...children) {
  const parent = byId(id);
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  morph(parent, element("div", {}, ...children));
  if (focused && document.activeElement.dataset.key !== focused) {
    parent.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  const present = [...old.childNodes];
  wanted.forEach((node, at) => {
    const there = present[at];
    if (!there) old.append(node);
    else if (there.isEqualNode(node)) return;
    else if (there.nodeName !== node.nodeName || node.nodeType === Node.TEXT_NODE) there.replaceWith(node);
    else {
      there.getAttributeNames().filter((name) => !node.hasAttribute(name)).forEach((name) => there.removeAttribute(name));
      for (const { name, value } of node.attributes) there.setAttribute(name, value);
      morph(there, node);
    }
  });
}

const quiet = (text) => element("p", { class: "quiet" }, text);

/** Takes a number, a BigInt or a string of digits. */
function count(value) {
  const big = BigInt(value);
  if (big < 10n ** 12n) return big.toLocaleString("en");
  return `about 2${[...Math.log2(Number(big)).toFixed()].map((digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit]).join("")}`;
}

const counted = (value, noun, plural = `${noun}s`) => `${count(value)} ${BigInt(value) === 1n ? noun : plural}`;

function bytes(value) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

function age(time, suffix = "") {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return element("time", { datetime: time, title: time }, `${Math.floor(seconds / size)} ${unit}${suffix}`);
}

/** IPv6 addresses lie above this, so that both families share one order and no range holds both. */
const V6 = 1n << 128n;

/** An address as a number, or undefined. */
function addressNumber(text) {
  if (/^\d{1,3}(\.\d{1,3}){3}$/.test(text)) {
    const octets = text.split(".").map(BigInt);
    return octets.every((octet) => octet < 256n) ? octets.reduce((sum, octet) => (sum << 8n) | octet) : undefined;
  }
  const [head, tail, extra] = text.split("::").map((half) => (half ? half.split(":") : []));
  const groups = tail ? [...head, ...Array(Math.max(1, 8 - head.length - tail.length)).fill("0"), ...tail] : head;
  if (extra || groups.length !== 8 || !groups.every((group) => /^[0-9a-f]{1,4}$/i.test(group))) return undefined;
  return V6 + groups.reduce((sum, group) => (sum << 16n) | BigInt(`0x${group}`), 0n);
}

function addressText(number) {
  if (number < V6) return [24n, 16n, 8n, 0n].map((shift) => (number >> shift) & 255n).join(".");
  // The URL parser writes the short form.
  return new URL(`http://[${(number - V6).toString(16).padStart(32, "0").match(/..../g).join(":")}]`).hostname.slice(1, -1);
}

/** The first address and size of a CIDR or a single address, or undefined. */
function addressRange(text) {
  const [, address, length] = text.match(/^([^/]+)(?:\/(\d{1,3}))?$/) ?? [];
  const number = address && addressNumber(address);
  if (number === undefined) return undefined;
  const bits = number < V6 ? 32 : 128;
  if (length > bits) return undefined;
  const size = 1n << BigInt(bits - (length ?? bits));
  return { first: number - (number % size), size };
}

const holds = ({ first, size }, number) => number >= first && number < first + size;
const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);
