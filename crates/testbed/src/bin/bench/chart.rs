//! Draws figures as SVG. No I/O happens here.
//!
//! It has no background, and only middle tones, so that it reads on a light page and on a dark one.

use crate::{measure::*, report::Series};

/// A section for each series, of small bar charts. Each chart has a linear scale from zero.
pub fn svg(all: &[Series]) -> String {
    let (mut body, mut y) = (String::new(), 0);
    for series in all {
        let [cluster, machine] = series.setting();
        let compares = matches!(&series.runs[..], [run] if !run.peers.is_empty());
        let against = if compares { ", against kube-proxy's modes" } else { "" };
        body += &text(0, y + 20, "title", &(cluster + against));
        body += &text(0, y + 38, "small", &machine);
        y += 52;
        for row in panels(series).chunks(2) {
            for (panel, x) in row.iter().zip([0, WIDTH - PANEL]) {
                body += &panel.draw(x, y);
            }
            y += 42 + ROW * row[0].bars.len() as u32;
        }
        y += 10;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{y}\" \
         viewBox=\"0 0 {WIDTH} {y}\" role=\"img\">\n<title>Kubelane's benchmark</title>\n\
         <style>{STYLE}</style>\n{body}</svg>\n"
    )
}

struct Panel {
    measure: Measure,
    /// Stands to the right of the heading.
    note: String,
    bars: Vec<Bar>,
}

struct Bar {
    name: String,
    figure: Option<f64>,
    ours: bool,
}

fn panels(series: &Series) -> Vec<Panel> {
    let panel = |measure: &Measure| match &series.runs[..] {
        [run] => {
            let bars = run.columns().enumerate().map(|(index, column)| Bar {
                name: column.name.clone(),
                figure: column.get(measure),
                ours: index == 0,
            });
            let note = run.lead(measure).map(|lead| match lead {
                1.0.. => format!("{} ahead", Unit::Times.show(Some(lead))),
                _ => format!("{} behind", Unit::Times.show(Some(1.0 / lead))),
            });
            Panel { measure: *measure, note: note.unwrap_or_default(), bars: bars.collect() }
        }
        runs => {
            let bars = runs.iter().map(|run| Bar {
                name: series.name_of(run),
                figure: run.ours.get(measure),
                ours: true,
            });
            let growth = runs[1..].iter().filter_map(|run| series.growth(run, 0, measure));
            let note = growth
                .reduce(f64::max)
                .map(|most| format!("up to {} the first", Unit::Times.show(Some(most))));
            Panel { measure: *measure, note: note.unwrap_or_default(), bars: bars.collect() }
        }
    };
    let drawn: &[_] = if series.runs.len() == 1 { &COMPARED } else { &IN_A_SERIES };
    drawn.iter().map(panel).filter(|p| p.bars.iter().any(|bar| bar.figure.is_some())).collect()
}

impl Panel {
    fn draw(&self, x: u32, y: u32) -> String {
        let Self { measure, note, bars } = self;
        let mut svg = text(x, y + 16, "heading", measure.label);
        svg += &text(x + PANEL, y + 16, "note end", note);
        let largest = bars.iter().filter_map(|bar| bar.figure).fold(f64::MIN_POSITIVE, f64::max);
        for (Bar { name, figure, ours }, top) in bars.iter().zip((y + 26..).step_by(ROW as usize)) {
            let (left, class) = (x + NAMES, if *ours { "ours" } else { "peer" });
            // The smallest bar must still be seen.
            let length = figure.map_or(0, |f| ((f / largest * LONGEST_BAR).round() as u32).max(1));
            svg += &text(left - 8, top + 11, "end", name);
            let place = format!(r#"x="{left}" y="{top}" width="{length}" height="14""#);
            svg += &format!("<rect class=\"{class}\" {place}/>\n");
            svg += &text(left + length + 6, top + 11, "figure", &measure.unit.show(*figure));
        }
        svg
    }
}

fn text(x: u32, y: u32, class: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text class=\"{class}\" x=\"{x}\" y=\"{y}\">{words}</text>\n")
}

const COMPARED: [Measure; 8] = [
    COLD_START,
    RESTART,
    IDLE_MEDIAN,
    CHURN_MEDIAN,
    CHURN_CPU,
    PEAK_MEMORY,
    KERNEL_MEMORY,
    // The rate itself drifts with the machine.
    SERVICE_SHARE,
];
const IN_A_SERIES: [Measure; 6] =
    [IDLE_MEDIAN, CHANGE_CPU, COLD_START, RESTART, PEAK_MEMORY, KERNEL_MEMORY];
const WIDTH: u32 = 840;
const PANEL: u32 = 400;
const NAMES: u32 = 104;
const LONGEST_BAR: f64 = 228.0;
const ROW: u32 = 19;
const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#757d87}\
    .title{font-size:16px;font-weight:600}.heading{font-size:13px;font-weight:600}\
    .small{font-size:11px}.end{text-anchor:end}\
    .note{font-weight:600;fill:#2b7de9}.ours{fill:#2b7de9}.peer{fill:#8c949e}";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests;

    #[test]
    fn bars_are_to_scale_and_a_loss_is_called_one() {
        let svg = svg(&[tests::comparison(), tests::growth()]);
        let widths = svg.lines().filter_map(|line| line.strip_prefix("<rect")?.split('"').nth(7));
        // 0.25 s, 16 s and 2 s.
        assert_eq!(widths.take(3).collect::<Vec<_>>(), ["4", "228", "29"]);
        for words in ["8.00x ahead", "2.00x behind", "up to 8.00x the first", "&lt;6.1>"] {
            assert!(svg.contains(words), "{words} is not in {svg}");
        }
        assert!(!svg.contains(RESTART.label));
    }
}
