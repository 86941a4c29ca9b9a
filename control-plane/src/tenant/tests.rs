use belfry_shared::tenant::TenantSettings;
use serde_json::{Value, json};

use super::*;
use crate::vault::Vault;

fn patch(tenant: &OpenTenant, patch: Value) -> Result<OpenTenant, Value> {
    tenant.patched(patch.as_object().unwrap(), &TenantSettings::default(), 2)
}

fn blank() -> OpenTenant {
    OpenTenant::blank("shop".parse().unwrap(), TenantSettings::default(), 1)
}

fn shop() -> OpenTenant {
    patch(&blank(), json!({"jwt_secret": "s", "max_joins_per_second": 7})).unwrap()
}

fn extensions(password: &str) -> Value {
    json!({"extensions": [{"type": "postgres", "settings": {
        "db_host": "db", "db_port": 5432, "db_name": "n", "db_user": "u", "db_password": password,
        "region": "r", "postgres_changes_pool": "2", "ssl_enforced": "False", "other": [1],
    }}]})
}

#[test]
fn a_patch_changes_only_the_fields_it_gives() {
    let given = json!({"max_concurrent_users": " 5", "private_only": "TRUE", "unknown": 1,
                       "client_presence_window_ms": -1, "max_client_presence_events_per_window": 9});
    let expected = TenantSettings {
        max_joins_per_second: 7,
        max_concurrent_users: 5,
        private_only: true,
        max_client_presence_events_per_window: Some(9),
        ..TenantSettings::default()
    };
    assert_eq!(patch(&shop(), given).unwrap().record.settings, expected);

    let reset = patch(&shop(), json!({"max_joins_per_second": null})).unwrap();
    assert_eq!(reset.record.settings, TenantSettings::default());
}

#[test]
fn every_fault_is_listed_under_its_field() {
    let given = json!({
        "max_concurrent_users": "many", "max_events_per_second": -1, "suspend": 2, "jwt_jwks": [],
        "extensions": [{"type": "mysql", "settings": {"db_port": "0", "db_name": "n",
                        "db_user": "u", "db_password": "p", "db_pool": 0}}],
    });
    let expected = json!({
        "max_concurrent_users": ["is invalid"],
        "max_events_per_second": ["must be greater than or equal to 0"],
        "suspend": ["is invalid"],
        "jwt_jwks": ["is invalid"],
        "jwt_secret": ["either jwt_secret or jwt_jwks must be provided"],
        "extensions": [{"type": ["is invalid"], "settings": [
            "db_host can't be blank", "db_port is invalid", "region can't be blank",
            "db_pool must be greater than 0",
        ]}],
    });
    assert_eq!(patch(&blank(), given).err(), Some(expected));
}

#[test]
fn sockets_close_only_when_admission_changes() {
    let before = shop();
    let closes = |given| {
        patch(&before, given).unwrap().record.sockets_generation != before.record.sockets_generation
    };
    assert!(!closes(json!({"jwt_secret": "t", "jwt_jwks": {"keys": []}})));
    assert!(closes(json!({"suspend": true})));
    assert!(closes(json!({"private_only": true})));
    assert!(!closes(json!({"jwt_secret": "s", "suspend": false, "max_events_per_second": 1})));
    assert!(!closes(extensions("p")));
}

#[test]
fn a_node_that_cannot_verify_again_is_told_to_close_sockets_only_when_a_key_goes() {
    let vault = Vault::new(&"key".into(), None);
    let sent =
        |tenant: &OpenTenant| tenant.clone().seal(&vault.first_sealer()).to_proto(&vault).unwrap();
    let keys = json!({"jwt_jwks": {"keys": [{"kid": "a"}]}, "jwt_jwks_url": "http://a.test/"});
    let before = patch(&shop(), keys).unwrap();
    for (given, is_removal) in [
        (json!({"jwt_secret_next": "t"}), false),
        (json!({"jwt_secret": "t", "jwt_secret_next": "s"}), false),
        (json!({"jwt_jwks": {"keys": [{"kid": "b"}, {"kid": "a"}]}}), false),
        (json!({"jwt_secret": "t"}), true),
        (json!({"jwt_jwks": {"keys": [{"kid": "a", "use": "enc"}]}}), true),
        (json!({"jwt_jwks_url": "http://b.test/"}), true),
    ] {
        let (old, new) = (sent(&before), sent(&patch(&before, given.clone()).unwrap()));
        assert_eq!(old.sockets_generation != new.sockets_generation, is_removal, "{given}");
        assert_eq!(old.admission_generation, new.admission_generation);
    }
}

#[test]
fn the_first_format_can_replace_a_key_but_not_hold_two() {
    let vault = Vault::new(&"key".into(), None);
    let before = shop();
    let mut replaced =
        patch(&before, json!({"jwt_secret": "t"})).unwrap().seal(&vault.first_sealer());
    assert_eq!(replaced.format(), 2);
    replaced.merge_generations();
    assert_eq!(replaced.format(), 1);
    assert_ne!(replaced.sockets_generation, before.record.sockets_generation);
    assert_eq!(
        patch(&before, json!({"jwt_secret_next": "t"}))
            .unwrap()
            .seal(&vault.first_sealer())
            .format(),
        2
    );
}

#[test]
fn database_settings_are_normalised_and_keep_no_password() {
    let tenant = patch(&shop(), extensions("hunter2")).unwrap();
    let expected = json!({
        "db_host": "db", "db_port": "5432", "db_name": "n", "db_user": "u", "region": "r",
        "subcriber_pool_size": 2, "ssl_enforced": false, "other": [1],
        "publication": "supabase_realtime", "slot_name": "supabase_realtime_replication_slot",
        "poll_interval_ms": 100, "poll_max_changes": 100, "poll_max_record_bytes": 1_048_576,
    });
    assert_eq!(Value::from(tenant.record.database.clone().unwrap().settings), expected);

    assert!(patch(&tenant, extensions("hunter2")).unwrap() == tenant);
    assert!(patch(&tenant, extensions("other")).unwrap() != tenant);
    assert_eq!(patch(&tenant, json!({"extensions": []})).unwrap().record.database, None);

    let stored =
        serde_json::to_string(&tenant.seal(&Vault::new(&"key".into(), None).first_sealer()))
            .unwrap();
    assert!(!stored.contains("hunter2"), "{stored}");
}

#[test]
fn settings_too_deep_to_read_back_are_refused() {
    let mut given = extensions("p");
    given["extensions"][0]["settings"]["other"] = (0..32).fold(json!(1), |inner, _| json!([inner]));
    let expected = json!({"extensions": [{"settings": ["is nested too deeply"]}]});
    assert_eq!(patch(&shop(), given).err(), Some(expected));
}

#[test]
fn a_whole_number_may_have_a_point() {
    let limit = |value| patch(&shop(), json!({"max_joins_per_second": value})).ok();
    assert_eq!(limit(500.0).unwrap().record.settings.max_joins_per_second, 500);
    assert!(limit(0.5).is_none());
}

#[test]
fn only_null_unsets_a_key_except_in_an_import() {
    let before = patch(&shop(), json!({"jwt_jwks_url": "http://a.test/"})).unwrap();
    let given = json!({"jwt_secret": ""});
    assert!(patch(&before, given.clone()).is_err());
    let imported = with_nulls_for_unset(given.as_object().unwrap().clone());
    assert!(imported.values().all(Value::is_null));
    assert!(patch(&before, imported.into()).is_ok());
    assert!(patch(&before, json!({"jwt_secret_next": ""})).unwrap() == before);
}
