//! Checks the alerts and the dashboard against pages of metrics.

use std::{fs, process::Command};

use kubelane_testbed::{Value, arm::Resource, find_program, json, scratch_dir};
use regex::Regex;

use crate::chart::{deploy, success};

#[test]
fn every_query_is_valid_and_selects_one_of_our_jobs() {
    let (folder, queries) = (scratch_dir(), queries());
    let rules = queries.iter().enumerate().map(|(index, query)| {
        json!({"record": format!("query{index}"), "expr": query.text.replace("$__rate_interval", "1m")})
    });
    let rules = json!({"groups": [{"name": "all", "rules": rules.collect::<Value>()}]});
    let file = folder.path().join("rules.yaml");
    fs::write(&file, rules.to_string()).unwrap();
    let mut promtool = Command::new(find_program("promtool"));
    success(promtool.args(["check", "rules"]).arg(file).output().unwrap());

    // So no metric escapes `unexported`: a name that is no function's has a job.
    let selector = r#"\w+\{job="kubelane-(proxy|controller)"[^}]*\}"#;
    let known = Regex::new(&format!(r"{selector}|\[\S+\]|\w+ by \([^)]*\)|\w+\(|unless")).unwrap();
    for Query { text, .. } in &queries {
        assert!(!known.replace_all(text, "").contains(char::is_alphabetic), "{text}");
    }
}

#[test]
fn a_wrong_name_label_or_value_is_noticed() {
    let query = Query::new(r#"sum by (a) (m{job="j", b=~"x|y", instance=~"$node"})"#, "{{c}}");
    let sound = "m{a=\"1\",b=\"x\",c=\"1\"} 1\nm{a=\"1\",b=\"y\",c=\"1\"} 1\n";
    assert_eq!(query.unexported("j", sound), [""; 0]);
    for (right, wrong) in [("m{", "mm{"), ("a=", "aa="), ("c=", "d="), ("\"y\"", "\"z\"")] {
        assert_ne!(query.unexported("j", &sound.replace(right, wrong)), [""; 0], "{wrong}");
    }
}

/// What the alerts and the dashboard ask of a job, and `page` does not have.
pub fn unexported(job: &str, page: &str) -> Vec<String> {
    let queries = queries();
    assert!(queries.iter().any(|query| query.text.contains(job)), "no query is about {job}");
    queries.iter().flat_map(|query| query.unexported(job, page)).collect()
}

struct Query {
    text: String,
    /// Those that it groups by or shows.
    labels: Vec<String>,
}

impl Query {
    /// `shown` is a legend, or an alert's annotations.
    fn new(text: &str, shown: &str) -> Self {
        let pattern = Regex::new(r"(?:by \(|\$labels\.|\{\{)(\w[\w, ]*\w|\w)").unwrap();
        let both = format!("{text} {shown}");
        let lists = pattern.captures_iter(&both).map(|found| found.extract::<1>().1[0]);
        Self {
            text: text.into(),
            labels: lists.flat_map(|l| l.split(", ")).map(Into::into).collect(),
        }
    }

    fn unexported(&self, job: &str, page: &str) -> Vec<String> {
        let selector = Regex::new(&format!(r#"(\w+)\{{job="{job}"([^}}]*)\}}"#)).unwrap();
        let matcher = Regex::new(r#"(\w+)[=!~]+"([^"]*)""#).unwrap();
        let mut missing = Vec::new();
        for (_, [name, matchers]) in selector.captures_iter(&self.text).map(|it| it.extract()) {
            let mut wanted: Vec<_> = self.labels.iter().map(|label| format!("{label}=")).collect();
            for (_, [label, values]) in matcher.captures_iter(matchers).map(|it| it.extract()) {
                wanted.extend(values.split('|').map(|value| format!("{label}=\"{value}\"")));
            }
            // Prometheus adds these, and `up`.
            wanted.retain(|label| !label.starts_with("job=") && !label.starts_with("instance="));
            let samples = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
            let parts: Vec<_> = samples.flat_map(|line| line.split(['{', ','])).collect();
            if parts.is_empty() && name != "up" {
                missing.push(name.into());
            }
            wanted.retain(|label| !parts.iter().any(|part| part.starts_with(label)));
            missing.extend(wanted.iter().map(|label| format!("{name} with {label}")));
        }
        missing
    }
}

fn queries() -> Vec<Query> {
    let read = |name| fs::read_to_string(deploy("chart/files").join(name)).unwrap();
    let alerts: Value = serde_saphyr::from_str(&read("alerts.yaml")).unwrap();
    let rules = alerts["groups"].items().iter().flat_map(|group| group["rules"].items());
    let rules = rules.map(|rule| Query::new(rule["expr"].text(), &rule["annotations"].to_string()));
    let dashboard: Value = read("dashboard.json").parse().unwrap();
    let lines = dashboard["panels"].items().iter().flat_map(|panel| panel["targets"].items());
    let lines = lines.map(|line| Query::new(line["expr"].text(), line["legendFormat"].text()));
    let variables = dashboard["templating"]["list"].items().iter().filter_map(|variable| {
        let arguments = variable["query"].text().strip_prefix("label_values(")?;
        let (selector, label) = arguments.trim_end_matches(')').rsplit_once(", ")?;
        Some(Query { text: selector.into(), labels: vec![label.into()] })
    });
    rules.chain(lines).chain(variables).collect()
}
