
// What isolates each pod, and the flows that were denied.

/** One line for each direction in which policies select the pod. */
function isolationLines(isolation = {}) {
  return Object.entries(isolation).filter(([, { count }]) => count > 0).map(([direction, { count: all, first }]) => {
    const more = all > first.length ? `, and ${count(all - first.length)} more` : "";
    return element("small", { class: "isolation" }, `${direction}: `, first.join(", "), more);
  });
}

function showDenied({ audit, policies, denied } = { denied: [] }) {
  byId("denied-panel").hidden = !policies && denied.length === 0;
  show("denied-title", audit ? "Flows that network policy would deny" : "Flows that network policy denied");
  const end = (pod, address) => [pod && [element("bdi", {}, pod), " "], element("code", {}, address)].flat();
  const rows = denied.toReversed().map((flow) => element("li", {},
    element("span", { class: "quiet" }, age(flow.time, " ago")),
    element("strong", { class: audit ? "warning" : "bad" }, flow.direction),
    element("span", {},
      end(flow.sourcePod, flow.source), " to ", end(flow.destinationPod, flow.destination),
      `, ${flow.protocol}${flow.port === undefined ? "" : ` port ${flow.port}`}, ${counted(flow.count, "packet")}`,
      element("small", {}, flow.why))));
  show("denied", rows.length ? element("ol", {}, rows) : quiet("None has been logged since the agent started."));
}
