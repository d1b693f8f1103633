
// The table of attachments. It draws one page of rows, however many there are.

const PAGE_ROWS = 15;
const HOOKING = { Hooked: "No traffic yet", Pending: "Attaching", OptedOut: "Opted out", Shaped: "Off: shaped", Off: "Off" };
const NAMES = new Intl.Collator("en", { numeric: true });
const ORDERS = {
  name: (a, b) => compare(!a.fault, !b.fault) || NAMES.compare(a.name, b.name),
  address: (a, b) => compare(a.numbers[0], b.numbers[0]),
  traffic: (a, b) => compare(total(b, "Bytes"), total(a, "Bytes")),
};

const table = { attachments: [], page: 0 };

/** Adds what searching and sorting need. */
function indexed(attachment) {
  const { pod, containerID, hostInterface, addresses, conditions, networkPolicy = {} } = attachment;
  const policies = Object.values(networkPolicy).flatMap(({ first }) => first);
  const fault = conditions.find((condition) => condition.status !== "True");
  const words = [pod, containerID, hostInterface, fault?.reason, ...addresses, ...policies].join(" ").toLowerCase();
  return { ...attachment, name: pod || containerID, fault, words, numbers: addresses.map(addressNumber) };
}

function total({ traffic }, unit, ways = ["sent", "received"], paths = ["fast", "stack"]) {
  return ways.flatMap((way) => paths.map((path) => traffic?.[way][path + unit] ?? 0)).reduce((a, b) => a + b);
}

/** Every word must match. A whole address or a CIDR matches by number: as text, 10.0.0.1 would find 10.0.0.17. */
function matcher(search) {
  const tests = search.map((word) => {
    const range = addressRange(word);
    return range ? (it) => it.numbers.some((number) => holds(range, number)) : (it) => it.words.includes(word);
  });
  return (attachment) => tests.every((test) => test(attachment));
}

function showAttachments() {
  const all = table.attachments;
  const search = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  // A short word such as "db" is in many container IDs by chance.
  const rank = ({ name }) => search.filter((word) => !name.toLowerCase().includes(word)).length;
  const order = ORDERS[byId("order").value];
  const found = all.filter(matcher(search)).sort((a, b) => compare(rank(a), rank(b)) || order(a, b));
  const lastPage = Math.max(0, Math.ceil(found.length / PAGE_ROWS) - 1);
  table.page = Math.max(0, Math.min(table.page, lastPage));
  const start = table.page * PAGE_ROWS;
  const page = found.slice(start, start + PAGE_ROWS);
  show("attachments", page.map(attachmentRow));
  const part = lastPage ? `${count(start + 1)} to ${count(start + page.length)} of ` : "";
  const whole = counted(all.length, "attachment");
  show("shown", part + (found.length === all.length ? whole : `${count(found.length)} found among ${whole}`));
  // A button that was really disabled would drop the focus.
  for (const [id, end] of [["previous", 0], ["next", lastPage]]) {
    Object.assign(byId(id), { ariaDisabled: table.page === end, hidden: !lastPage });
  }
}

function attachmentRow(attachment) {
  const { name, containerID, ifname, hostInterface, addresses, fault, fastPath, traffic, networkPolicy } = attachment;
  const amount = (way) => element("td", { class: "number" }, traffic
    ? [bytes(total(attachment, "Bytes", [way])), element("small", {}, counted(total(attachment, "Packets", [way]), "packet"))]
    : "–");
  const packets = total(attachment, "Packets");
  const share = String(Math.floor((100 * total(attachment, "Packets", undefined, ["fast"])) / packets));
  return element("tr", {},
    element("th", { scope: "row" }, element("bdi", {}, name), element("small", {}, `${ifname} on ${hostInterface}`),
      isolationLines(networkPolicy)),
    element("td", {}, addresses.map((address) => element("code", {}, address))),
    fault
      ? element("td", { class: "bad why" }, `Not ${fault.type}`, element("small", {}, `${fault.reason}: ${fault.message}`))
      : element("td", { class: "good" }, "Programmed"),
    amount("sent"),
    amount("received"),
    packets
      ? element("td", {}, element("progress", { max: 100, value: share, "aria-hidden": "true" }), `${share}%`)
      : element("td", { class: "quiet" }, HOOKING[fastPath] ?? fastPath),
    element("td", {}, element("button",
      { class: "link", "data-explain": name, "data-key": `${containerID}/${ifname}`, "aria-label": `Explain ${name}` },
      "Explain")));
}

function turnTo(page) {
  table.page = page;
  showAttachments();
}

byId("search").addEventListener("input", () => turnTo(0));
byId("order").addEventListener("change", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(table.page - 1));
byId("next").addEventListener("click", () => turnTo(table.page + 1));
