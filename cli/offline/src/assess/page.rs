//! The findings as a page, for someone who will not run the command.

use html_escape::encode_text;
use spotfall_core::time::HOURS_A_MONTH;
use spotfall_core::units::Rate;

use super::findings::{Alike, DOLLAR, Findings, Row, dollars};
use crate::html;

/// More would bury the rest of the page. JSON has them all.
const MAX_BLOCKERS: usize = 200;
/// These are shown at once, and the others on request.
const FIRST_BLOCKERS: usize = 8;
const MEANINGS: [(&str, &str); 5] = [
    ("", ""),
    ("idle", "Nodes whose GPUs no pod asks for are removed"),
    ("fit", "Pods are packed onto fewer or smaller nodes"),
    ("spot", "Pods that can bear a restart move to Spot"),
    ("left", ""),
];

pub fn of(findings: &Findings) -> String {
    let place = findings.cluster.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let warning = |text: &String| format!("<p class=\"broken\">{}</p>\n", encode_text(text));
    let mut body = format!("<p class=\"answer\">{}</p>\n", encode_text(&findings.summary()));
    body.extend(findings.warnings.iter().map(warning));
    if findings.all.nodes > 0 {
        body.extend([headlines(findings), sum(findings), groups(findings)]);
    }
    body.extend([blockers(findings), assumptions(findings)]);
    html::page(&format!("What Spotfall would save{place}"), include_str!("page.css"), &body)
}

fn headlines(findings: &Findings) -> String {
    let (all, month) = (&findings.all, findings.all.costs.rounded(HOURS_A_MONTH, DOLLAR));
    let facts = [
        ("Now, a month", dollars(month.now(), DOLLAR)),
        ("With Spotfall", dollars(month.with_spotfall, DOLLAR)),
        ("Estimated saving", dollars(month.saved(), DOLLAR)),
        ("Idle GPUs", format!("{} of {}", all.idle_gpus, all.gpus)),
    ];
    format!("<dl>{}</dl>\n", facts.map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>")).concat())
}

fn sum(findings: &Findings) -> String {
    let costs = findings.all.costs;
    let parts =
        [("left", costs.with_spotfall), ("spot", costs.spot), ("fit", costs.better_fit), ("idle", costs.idle_nodes)];
    let part = |(class, Rate(micros))| {
        format!(
            r#"<span class="{class}" style="width: {:.2}%"></span>"#,
            micros as f64 * 100.0 / costs.now().0.max(1) as f64
        )
    };
    let line = |((name, hour, month), (class, meaning)): (_, (&str, &str))| {
        let key = if class.is_empty() { String::new() } else { format!(r#" class="key {class}""#) };
        let meaning = if meaning.is_empty() { String::new() } else { format!("<small>{meaning}</small>") };
        format!("<tr><th><span{key}>{name}</span>{meaning}</th><td>{hour}</td><td>{month}</td></tr>\n")
    };
    let lines: String = findings.sum().into_iter().zip(MEANINGS).map(line).collect();
    format!(
        "<h2>Where the saving comes from</h2>\n<div class=\"bar\" aria-hidden=\"true\">{}</div>\n\
         <table class=\"amounts sum\"><thead><tr><td></td><th>An hour</th><th>A month</th></tr></thead>\n{lines}</table>\n",
        parts.map(part).concat()
    )
}

fn groups(findings: &Findings) -> String {
    let line = |row: &Row| {
        let [now, with_spotfall] = row.costs_in_words();
        let about = format!("{}: {}", row.launched_by(), row.nodes_in_words());
        format!(
            "<tr><th>{}<small>{}</small></th><td>{} of {}</td><td>{now}</td><td>{with_spotfall}</td></tr>\n",
            encode_text(row.name()),
            encode_text(&about),
            row.idle_gpus,
            row.gpus
        )
    };
    format!(
        "<h2>GPU nodes, and their cost an hour</h2>\n<table class=\"amounts\">\
         <thead><tr><td></td><th>Idle GPUs</th><th>Now</th><th>With Spotfall</th></tr></thead>\n{}</table>\n",
        findings.rows.iter().map(line).collect::<String>()
    )
}

fn blockers(findings: &Findings) -> String {
    let (heading, all) = ("<h2>What blocks a saving, or would not fit</h2>", &findings.blockers);
    if all.is_empty() {
        return format!("{heading}\n<p>Nothing.</p>\n");
    }
    let item = |alike: &Alike| {
        let [names, effect, cause, fix] = [&alike.names(), &alike.effect(), &alike.first().cause, &alike.first().fix]
            .map(|text| encode_text(text).into_owned());
        format!("<li><b>{names}</b> <small>{effect}</small><p>Why: {cause}.</p><p>Fix: {fix}.</p></li>\n")
    };
    let list =
        |items: &[Alike]| format!("<ul class=\"blockers\">\n{}</ul>\n", items.iter().map(item).collect::<String>());
    let (first, others) = all[..all.len().min(MAX_BLOCKERS)].split_at(all.len().min(FIRST_BLOCKERS));
    let mut section = format!("{heading}\n<p>{}.</p>\n{}", findings.blocked_in_words(), list(first));
    if !others.is_empty() {
        let cut =
            if all.len() > MAX_BLOCKERS { "<p><code>spotfall assess --json</code> lists the rest.</p>" } else { "" };
        section +=
            &format!("<details><summary>{} more</summary>{}{cut}</details>\n", all.len() - first.len(), list(others));
    }
    section
}

fn assumptions(findings: &Findings) -> String {
    let items: String = findings.assumptions.iter().map(|text| format!("<li>{}</li>\n", encode_text(text))).collect();
    format!("<h2>What this assumes</h2>\n<ul>\n{items}</ul>\n")
}
