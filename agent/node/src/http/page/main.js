
// The other sections, the explain form, and the refresh.

const REFRESH_MS = 2000;
const PATIENCE_MS = 6000;

/** The addresses are relative, so the page also works behind a proxy's path. */
async function ask(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `The agent answered with status ${response.status}.`);
}

/** The browser's own errors, such as a timeout, have other names. */
const failure = (error) => (error.name === "Error" ? error.message : "The agent does not answer.");

/** A fast path that was turned off is the operator's wish. */
const isFailing = (condition) => condition.status !== "True" && condition.reason !== "Disabled";
/** These are the warnings of the agent's own verdict. */
const isHarmless = ({ type, reason }) =>
  type === "FastPath" || (type === "PeersReachable" && reason === "Unsupported") || ["Forbidden", "UnsupportedRule"].includes(reason);
const TONES = { fault: "bad", warning: "warning" };
const EVENT_TONES = { Repaired: "warning", Recovered: "good" };

function showVerdict(text, tone, node) {
  show("verdict", element("span", { class: tone }, text));
  document.title = [text, node, "berth"].filter(Boolean).join(" · ");
}

function showConditions({ node, conditions, notices, faults = [], verdict, policy }) {
  const faulty = table.attachments.filter((attachment) => attachment.fault).length;
  const summary = [verdict.summary !== "Faulty pods" && verdict.summary, faulty && counted(faulty, "faulty pod")];
  show("node", node);
  showVerdict(summary.filter(Boolean).join(" · "), TONES[verdict.severity] ?? "good", node);
  show("conditions", conditions.map((condition) => {
    const { type, status, reason, message, lastTransitionTime } = condition;
    const tone = isFailing(condition) ? (isHarmless(condition) ? "warning" : "bad") : status === "True" ? "good" : "quiet";
    return element("li", { class: tone === "bad" && "failing" },
      element("h3", {}, type, element("span", { class: tone }, status)),
      element("p", { class: "quiet" }, `${reason}, for `, age(lastTransitionTime)),
      // A fault's message has a banner, and the list of blocks has the maps.
      !isFailing(condition) && reason !== "AddressesFree" && message && element("p", {}, message));
  }));
  const banners = [
    ...conditions.filter(isFailing).map((it) => [!isHarmless(it), `Not ${it.type}`, it.message || it.reason]),
    ...notices.map((text) => [faults.includes(text), faults.includes(text) ? "Fault" : "Notice", text]),
    ...(policy.warnings ?? []).map((text) => [false, "Masquerade config", text]),
  ];
  show("notices", banners.sort(([a], [b]) => compare(b, a)).map(([isFault, title, text]) =>
    element("li", { class: isFault && "failing" }, element("strong", { class: isFault ? "bad" : "warning" }, `${title}: `), text)));
}

function showPolicy({ source, version }, policy) {
  if (policy.message === "no policy is loaded yet") return show("policy", quiet("No policy is loaded yet."));
  if (policy instanceof Error) return show("policy", element("p", { class: "bad" }, `Could not ask for the policy. ${failure(policy)}`));
  const list = (title, ranges, all = ranges.length) => all > 0 && [
    element("dt", {}, title),
    element("dd", { tabindex: ranges.length > 8 && "0" },
      ranges.map((range) => element("code", {}, range)),
      all > ranges.length && element("small", {}, `and ${count(all - ranges.length)} more; Explain answers for any address`)),
  ];
  const { nonMasqueradeCIDRs: exempt, masqueradeCIDRs: holes, exemptLinkLocal, snatAddresses } = policy;
  const origins = { config: "From the config", defaults: "The defaults", retained: "The last good policy" };
  show("policy",
    quiet(`${origins[source] ?? "Being loaded"}${version && `, version ${version}`}. ` +
      "Traffic to any range not listed here is masqueraded, unless it stays in the cluster."),
    element("dl", {},
      list(`Keeps the pod's address (${counted(exempt.count, "range")})`, exempt.first, exempt.count),
      list("Link-local, also kept", exemptLinkLocal),
      list(`Masqueraded even so (${counted(holes.count, "range")})`, holes.first, holes.count),
      list("Masqueraded as", snatAddresses)));
}

function showEvents(events) {
  const rows = events.toReversed().map(({ time, reason, pod, message }) => element("li", {},
    element("span", { class: "quiet" }, age(time, " ago")),
    element("strong", { class: EVENT_TONES[reason] ?? "bad" }, reason),
    element("span", {}, pod && [element("bdi", {}, pod), ": "], message)));
  show("events", rows.length ? element("ol", {}, rows) : quiet("No failure, repair or recovery since the agent started."));
}

function showFacts({ version, fastPath, peers, repairs, advertised }) {
  const repaired = Object.entries(repairs).map(([kind, times]) => `${kind} ${times}`).join(", ");
  show("facts", [
    `berth ${version}`,
    fastPath.uplinks.length > 0 && `${fastPath.hook} on ${fastPath.uplinks.join(", ")}`,
    peers.direct + peers.tunnelled > 0 && `other nodes: ${peers.direct} direct, ${peers.tunnelled} tunnelled`,
    advertised !== undefined && `room advertised for ${counted(advertised, "pod")}`,
    repaired && `repairs: ${repaired}`,
  ].filter(Boolean).join(" · "));
}

const refresh = { isPaused: false, lastAnswer: undefined, drawnBlocks: "" };

function showStatus(status, policy) {
  table.attachments = status.attachments.map(indexed);
  showConditions(status);
  // Thousands of squares are worth drawing only when they change.
  const blocks = JSON.stringify([status.blocks, table.attachments.map(({ words }) => words)]);
  if (blocks !== refresh.drawnBlocks) showBlocks(status.blocks, table.attachments);
  refresh.drawnBlocks = blocks;
  showAttachments();
  showPolicy(status.policy, policy);
  showDenied(status.networkPolicy);
  showEvents(status.events);
  showFacts(status);
}

function showClock() {
  const { isPaused, lastAnswer } = refresh;
  show("updated", isPaused && element("strong", { class: "warning" }, "Paused. "), lastAnswer && `Updated ${lastAnswer}`);
  show("pause", isPaused ? "Resume" : "Pause");
}

async function update() {
  const [status, policy] = await Promise.all([ask("status").catch(() => undefined), ask("policy").catch((error) => error)]);
  document.body.classList.toggle("stale", !status);
  byId("unreachable").hidden = Boolean(status);
  if (status) {
    refresh.lastAnswer = new Date().toLocaleTimeString();
    showClock();
    showStatus(status, policy);
  } else {
    showVerdict("Unreachable", "bad", byId("node").textContent);
    show("unreachable", "The agent does not answer: it may be restarting, or the port-forward may have ended. ",
      refresh.lastAnswer && `This is what it said at ${refresh.lastAnswer}. `, "The page keeps trying.");
  }
}

async function keepUpdated() {
  try {
    if (!refresh.isPaused && !(document.hidden && refresh.lastAnswer)) await update();
  } finally {
    // The agent reads each pod's counters for every answer, so a crowded node is asked less often.
    setTimeout(keepUpdated, REFRESH_MS + table.attachments.length);
  }
}

byId("pause").addEventListener("click", () => {
  refresh.isPaused = !refresh.isPaused;
  showClock();
});

let questions = 0;
byId("explain").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = ++questions;
  const fields = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
  show("answer", quiet("Asking…"));
  const answer = await ask(`explain?${new URLSearchParams(fields)}`).then(
    ({ summary, steps }) => [
      element("p", { class: "summary" }, summary),
      element("dl", {}, steps.map(({ topic, text, fault }) =>
        [element("dt", {}, topic), element("dd", { class: fault && "bad" }, text)])),
      element("small", {}, `As of ${new Date().toLocaleTimeString()}. Press Explain to ask again.`),
    ],
    (error) => element("p", { class: "bad" }, failure(error)));
  if (question === questions) show("answer", answer);
});

document.addEventListener("click", ({ target }) => {
  const { search, explain } = target.closest("[data-search], [data-explain]")?.dataset ?? {};
  if (search) {
    byId("search").value = search;
    byId("search").focus();
    turnTo(0);
  } else if (explain) {
    byId("explain").elements.pod.value = explain;
    byId("explain").elements.destination.focus();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    byId("search").focus();
  }
});

keepUpdated();
