//! Any binding is read or refused with a reason, and a quoted value is never taken for syntax.

use belfry_rls::binding::Binding;
use belfry_rls::filter::Filter;
use serde_json::json;

use crate::Target;

pub(crate) const FILTERS: Target = Target {
    name: "filters",
    check,
    seeds: &[
        br#"id=not.in.(1,"a,b"),name=ilike."%\"x",done=is.null"#,
        b"or=(data->a->>b.eq.7,not.and(n.gte.1,tags.cs.{a,b})),span=ov.[1,5)",
        br#"data=cd.{"a":[1,")"]}"#,
    ],
};

fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let refusal = match Binding::parse(&json!({"table": text, "filter": text})) {
        Ok(binding) => {
            assert!(binding.covers("public", &text.replace('%', "any")));
            binding.no_table()
        }
        Err(reason) => reason,
    };
    assert!(!refusal.is_empty());

    let quoted = format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    for filter in [format!("a=eq.{quoted},b=eq.1"), format!("or=(a.eq.{quoted},and(b.eq.1))")] {
        let parsed = Filter::parse(&filter).ok().flatten().expect("a quoted value was refused");
        let read: Vec<_> = parsed.leaves().iter().map(|it| (&*it.column, &*it.value)).collect();
        assert_eq!(read, [("a", text), ("b", "1")]);
    }
}
