
// The map of each block: one square for each address.

/** A block of this size or less is drawn whole. Of a larger one, only the rows in which something happens. */
const DRAWN_WHOLE = 256n;
const MAX_ROWS = 64;

function showBlocks(blocks, attachments) {
  const holders = attachments.flatMap((attachment) => attachment.numbers.map((number) => [number, attachment]));
  const maps = blocks.map((block) => {
    const range = addressRange(block.cidr);
    return blockMap(block, range, new Map(holders.filter(([number]) => holds(range, number))));
  });
  show("blocks", maps.length ? maps : quiet("This node has no block."));
}

function blockMap(block, range, holders) {
  const released = new Set((block.released ?? []).map(addressNumber));
  const band = block.staticBand?.map(addressNumber) ?? [];
  // A podCIDR keeps back its network address, and in IPv4 its broadcast address too.
  const keptBack = range.size - BigInt(block.capacity);
  const isReserved = (number) =>
    (keptBack > 0n && number === range.first) || (keptBack > 1n && number === range.first + range.size - 1n);

  function square(number) {
    const [holder, address] = [holders.get(number), addressText(number)];
    const isStatic = number >= band[0] && number <= band[1];
    const [kind, what] =
      holder ? [holder.fault ? "faulty" : "used", holder.name]
      : released.has(number) ? ["released", "recently released"]
      : isReserved(number) ? ["reserved", "never given out"]
      : [isStatic ? "static" : "free", "free"];
    const title = `${address}: ${what}${isStatic ? " (static band)" : ""}`;
    return element("i", { class: kind, title, "data-search": holder && address });
  }

  const isSmall = range.size <= 16n;
  const squares = (first, length) => Array.from({ length: Number(length) }, (_, at) => square(first + BigInt(at)));
  const busy = [...holders.keys(), ...released, ...band];
  const width = rowStarts(range, busy, 32n).length > 16 ? 64n : 32n;
  const elsewhere = BigInt(block.used) - BigInt(holders.size);
  const notes = [
    band.length > 0 && `Static band ${block.staticBand.join(" to ")}.`,
    elsewhere > 0n && `${count(elsewhere)} in use by no attachment, and not drawn.`,
  ];
  const use = `${count(block.used)} of ${count(block.capacity)}`;
  const free = BigInt(block.capacity) - BigInt(block.used);
  const state = block.draining ? "draining" : free > 0n ? `${count(free)} free` : "full";
  return element("div", { class: isSmall ? "block small" : "block" },
    element("h3", {},
      element("button", { class: "link", "data-search": block.cidr, "data-key": block.cidr, title: "List its attachments" },
        element("code", {}, block.cidr)),
      element("small", { class: block.draining && "warning" }, isSmall ? state : `${use} used, ${state}`)),
    element("div", { class: width > 32n ? "map dense" : "map", role: "img", "aria-label": `${use} used, ${state}, ${released.size} recently released` },
      isSmall ? squares(range.first, range.size) : rows(range, rowStarts(range, busy, width), width, band, squares)),
    element("small", {}, notes.filter(Boolean).join(" ")));
}

function rowStarts({ first, size }, busy, width) {
  if (size <= DRAWN_WHOLE) return Array.from({ length: Number(size / width) }, (_, at) => first + BigInt(at) * width);
  return [...new Set([first, ...busy.map((number) => number - (number % width))])].sort(compare);
}

function rows({ first, size }, starts, width, band, squares) {
  let next = first;
  const gap = (length, what) =>
    length > 0n && element("span", { class: next < band[1] && "static" }, `${count(length)} ${what}`);
  const drawn = starts.slice(0, MAX_ROWS).flatMap((start) => {
    const skipped = gap(start - next, "free");
    const isLabelled = width === 32n || skipped || start % 256n === 0n;
    next = start + width;
    return [skipped, element("b", {}, isLabelled && rowLabel(start, size)), squares(start, width)];
  });
  return [...drawn, gap(first + size - next, starts.length > MAX_ROWS ? "more, not drawn" : "more, all free")];
}

/** The end of an address, which is all that differs within most blocks. */
function rowLabel(number, size) {
  const text = addressText(number);
  if (number >= V6) return `:${text.split(":").at(-1) || "0"}`;
  return `.${text.split(".").slice(size > 256n ? -2 : -1).join(".")}`;
}
