//! Who subscribes: a role and claims.

use belfry_test_support::changes::Dice;
use serde_json::{Value, json};

use super::columns::USERS;

/// Those that tokens name.
pub(super) const ROLES: &[&str] =
    &["anon", "authenticated", "service_role", "editor", "intern", "keeper", "heir"];

/// The claims of a token, but for its times.
pub(super) fn draw_claims(dice: &mut Dice) -> Value {
    let role = if dice.percent(55) { "authenticated" } else { dice.pick(ROLES) };
    let claims = [
        ("sub", json!(dice.pick(USERS))),
        ("team", json!(dice.pick(&["red", "Red", "blue", "r,\"d\\", "it's"]))),
        ("room", dice.pick(&[json!(1), json!(2), json!("02"), json!(3), json!(null)])),
        ("mood", json!(dice.pick(&["sad", "ok", "happy"]))),
        ("admin", dice.pick(&[json!(true), json!(false), json!("yes")])),
        ("amount", json!(dice.pick(&["1", "1.00", "2.5"]))),
        ("email", json!(dice.pick(&["ANN@x", "bob@x"]))),
        ("badge", json!(dice.pick(&["1", "2", "2", "3", "null"]))),
    ];
    dice.some(90, claims).into_iter().chain([("role", json!(role))]).collect()
}
