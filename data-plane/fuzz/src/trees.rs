//! Any text gives a tree or none, and a name in a tree never changes which columns it reads.

use belfry_rls::node_tree::Node;

use crate::Target;

pub(crate) const TREES: Target = Target {
    name: "trees",
    check,
    seeds: &[
        b"{OPEXPR :opfuncid 67 :args ({VAR :varattno 3 :varlevelsup 0} {CONST :constvalue 1 [ 7 ]})}",
        br#"{SUBLINK :subselect {QUERY :colnames ("a\ \}" "b") :quals {VAR :varlevelsup 1} :limit <>}}"#,
        b":varlevelsup",
    ],
};

fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Some(tree) = Node::parse(text) {
        let nodes = tree.walk().len();
        assert!(nodes <= text.matches('{').count() && tree.columns().count() <= nodes);
    }

    // As Postgres would print an alias of that name.
    let escape = |character| " \n\t(){}\\".contains(character).then_some('\\');
    let name: String = text.chars().flat_map(|it| escape(it).into_iter().chain([it])).collect();
    let column = |number| format!("{{VAR :varattno {number} :varlevelsup 1}}");
    let (before, after) = (column(1), column(2));
    let text = format!("{{QUERY :a {before} :b {{ALIAS :aliasname {name} :c <>}} :d {after}}}");
    let tree = Node::parse(&text).expect("a name was taken for syntax");
    assert_eq!((tree.walk().len(), tree.columns().collect()), (4, vec![1, 2]));
}
