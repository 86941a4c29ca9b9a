//! Asking the two routes, and carrying out the fixes that they give.

use belfry_test_support::changes::Stage;
use belfry_test_support::connect::SHOP;
use belfry_test_support::{Answer, Ask, eventually};
use reqwest::Method;
use serde_json::{Value, json};

pub(super) const FAULT: &str = "fault";
pub(super) const ADVICE: &str = "advice";

pub(super) async fn start() -> Stage {
    with_timings("").await
}

pub(super) async fn with_timings(timings: &str) -> Stage {
    let stage = Box::pin(Stage::with(json!({}), timings)).await;
    // Each question makes connections, and SCRAM is slow in a debug build.
    stage.postgres.write("data/pg_hba.conf", "host all all 127.0.0.0/8 password\n");
    stage.run("select pg_reload_conf()").await;
    stage
}

/// `changes` are to the settings of the tenant's database as they were at first.
pub(super) async fn configure(stage: &Stage, changes: Value) {
    stage.project.dev.admin.update(SHOP, stage.postgres.fields(changes)).await;
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// What a sentence has in backticks.
pub(super) fn quoted(fix: &str) -> Vec<&str> {
    fix.split('`').skip(1).step_by(2).collect()
}

/// Runs SQL as psql would, or changes the setting that the sentence names.
pub(super) async fn apply(stage: &Stage, fix: &str) {
    if fix.ends_with("commit;") {
        stage.run(fix).await;
    } else if fix.ends_with(';') {
        for statement in fix.lines().filter(|line| !line.starts_with("--")) {
            stage.run(statement).await;
        }
    } else if let (true, &[name, value, ..]) =
        (fix.starts_with("Set the tenant's"), &quoted(fix)[..])
    {
        configure(stage, json!({name: serde_json::from_str(value).unwrap_or(json!(value))})).await;
    } else {
        panic!("cannot carry out: {fix}");
    }
}

pub(super) async fn findings(stage: &Stage) -> Vec<Value> {
    serde_json::from_value(stage.project.read("doctor").await["findings"].take()).unwrap()
}

pub(super) async fn verdict(stage: &Stage) -> String {
    text(&stage.project.read("doctor").await["verdict"]).into()
}

/// A finding that `doctor` is expected to have, by its code and some words of its message.
pub(super) struct Expected<'a>(pub(super) &'a str, pub(super) &'a str);

impl Expected<'_> {
    fn fits(&self, finding: &Value) -> bool {
        finding["code"] == self.0 && text(&finding["message"]).contains(self.1)
    }

    /// Returns its fix.
    pub(super) async fn found(&self, stage: &Stage, severity: &str) -> String {
        let finding =
            eventually(&format!("the finding {} with {:?}", self.0, self.1), async || {
                let found = findings(stage).await;
                found.iter().find(|finding| self.fits(finding)).cloned().ok_or(found)
            })
            .await;
        assert_eq!(finding["severity"], severity, "{finding}");
        text(&finding["fix"]).into()
    }

    /// With it goes every fault.
    pub(super) async fn gone(&self, stage: &Stage) {
        eventually(&format!("the finding {} to go, and no fault", self.0), async || {
            let mut left = findings(stage).await;
            left.retain(|finding| self.fits(finding) || finding["severity"] == FAULT);
            if left.is_empty() { Ok(()) } else { Err(left) }
        })
        .await;
    }

    pub(super) async fn cure(&self, stage: &Stage, severity: &str) {
        apply(stage, &self.found(stage, severity).await).await;
        self.gone(stage).await;
    }
}

pub(super) async fn post_question(stage: &Stage, question: &Value) -> Answer {
    let path = format!("/api/tenants/{SHOP}/explain");
    stage.project.dev.admin.request(Method::POST, &path).json(question).ask().await
}

/// What `explain` has answered.
pub(super) struct Told(pub(super) Value);

/// `claims` are changes to those of a good token, unless the question has its own.
pub(super) async fn explain(stage: &Stage, claims: &Value, question: &Value) -> Told {
    let mut question = question.clone();
    if question["token"].is_null() {
        question["token"] = stage.project.tenant.token(claims.clone()).into();
    }
    let told = post_question(stage, &question).await.assert_status(200).json()["data"].take();
    assert!(!told["steps"].to_string().contains("could not finish"), "{told:#}");
    Told(told)
}

impl Told {
    pub(super) fn arrives(&self) -> bool {
        self.0["arrives"].as_bool().unwrap()
    }

    #[track_caller]
    pub(super) fn is(&self, verdict: &str, arrives: bool) -> &Self {
        assert_eq!((text(&self.0["verdict"]), self.arrives()), (verdict, arrives), "{:#}", self.0);
        self
    }

    #[track_caller]
    pub(super) fn says(&self, words: &str) -> &Self {
        assert!(text(&self.0["summary"]).contains(words), "no {words:?} in {:#}", self.0);
        self
    }

    /// What it says of one table of a wildcard.
    #[track_caller]
    pub(super) fn table(&self, name: &str) -> Self {
        let found = self.0["tables"].as_array().unwrap().iter().find(|it| it["table"] == name);
        Self(found.unwrap_or_else(|| panic!("no {name} in {:#}", self.0)).clone())
    }

    /// It has such a step, with these words in its message. Returns its fix, which may be empty.
    #[track_caller]
    pub(super) fn step(&self, status: &str, name: &str, words: &str) -> &str {
        let found = self.0["steps"].as_array().unwrap().iter().find(|step| {
            step["status"] == status
                && step["step"] == name
                && text(&step["message"]).contains(words)
        });
        let step =
            found.unwrap_or_else(|| panic!("no {status} at {name} with {words:?} in {:#}", self.0));
        step["fix"].as_str().unwrap_or_default()
    }

    #[track_caller]
    pub(super) fn stops(&self, name: &str, words: &str) -> &str {
        assert!(!self.arrives(), "{:#}", self.0);
        self.step("stops", name, words)
    }

    #[track_caller]
    pub(super) fn passes(&self) -> &Self {
        assert!(self.arrives(), "{:#}", self.0);
        self
    }
}

/// The step `name` stops it, and once its fix is carried out nothing does.
pub(super) async fn cure_step(
    stage: &Stage,
    claims: &Value,
    question: &Value,
    name: &str,
    words: &str,
) {
    apply(stage, explain(stage, claims, question).await.stops(name, words)).await;
    explain(stage, claims, question).await.passes();
}
