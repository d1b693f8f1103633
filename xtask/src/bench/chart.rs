//! berth's speed over the baseline's, as bars on a logarithmic axis.

use super::report::{Row, Target};

const LABELS: f64 = 270.0;
const PLOT: f64 = 440.0;
const TOP: f64 = 56.0;
const LINE: f64 = 20.0;
const TICKS: [f64; 9] = [0.5, 0.75, 1.0, 1.5, 2.0, 4.0, 8.0, 16.0, 32.0];

pub fn svg(rows: &[Row]) -> String {
    let bars: Vec<_> = rows
        .iter()
        .filter_map(|row| if let Target::AtLeast(least) = row.target { Some((row, least)) } else { None })
        .collect();
    let (least, most) = bars.iter().fold((0.75_f64, 2.0_f64), |(least, most), (row, target)| {
        (least.min(row.result.low), most.max(row.result.high).max(*target))
    });
    let x = |ratio: f64| LABELS + PLOT * (ratio / least).ln() / (most / least).ln();
    let bottom = TOP + LINE * bars.len() as f64;
    let (width, height) = (LABELS + PLOT + 60.0, bottom + 28.0);

    let mut parts = vec![format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="15" font-weight="bold">berth's speed over ptp, host-local and iptables</text>
<text x="12" y="40" fill="#555">Bars are medians, whiskers quartiles and diamonds targets. Orange misses its target.</text>"##
    )];
    for tick in TICKS.into_iter().filter(|tick| (least..=most).contains(tick)) {
        let (at, colour) = (x(tick), if tick == 1.0 { "#222" } else { "#ddd" });
        parts.push(format!(
            r#"<path d="M{at:.1} {TOP}V{bottom}" stroke="{colour}"/><text x="{at:.1}" y="{}" text-anchor="middle">{tick}x</text>"#,
            bottom + 16.0
        ));
    }
    for (index, (row, target)) in bars.into_iter().enumerate() {
        let y = TOP + LINE * (index as f64 + 0.5);
        let [one, low, median, high, goal] = [1.0, row.result.low, row.result.median, row.result.high, target].map(x);
        let colour = if row.meets_target() { "#6aa5dc" } else { "#f0a050" };
        let (label, value, baseline) = (LABELS - 10.0, high.max(goal).max(one) + 8.0, y + 4.0);
        parts.push(format!(
            r##"<text x="{label}" y="{baseline}" text-anchor="end">{}</text>
<path d="M{one:.1} {y}H{median:.1}" stroke="{colour}" stroke-width="13"/><path d="M{low:.1} {y}H{high:.1}" stroke="#222"/>
<path d="M{goal:.1} {y}m-4 0l4 4l4-4l-4-4z"/><text x="{value:.1}" y="{baseline}">{:.2}x</text>"##,
            row.name, row.result.median
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
