//! TLS to the database, for the pool and the reader alike.

use belfry_test_support::connect::{Listener, Postgres, Project, SHOP, until_delivered};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::bad_days::{UNAVAILABLE, expect_refusal};

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority() -> Authority {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "an authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

async fn serve_tls(postgres: &mut Postgres, host: &str, authority: &Authority) {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([host.into()]).unwrap().signed_by(&key, authority);
    postgres.write("data/server.crt", &certificate.unwrap().pem());
    postgres.write("data/server.key", &key.serialize_pem());
    postgres.restart(&["ssl=on"]).await;
}

async fn expect_only_tls(postgres: &Postgres) {
    let ours = "from pg_stat_activity join pg_stat_ssl using (pid)
                where application_name like 'belfry%'";
    assert_eq!(postgres.text(&format!("select count(*)::text {ours} and not ssl")).await, "0");
    let kinds = format!("select string_agg(distinct backend_type || ' ' || ssl, ', ') {ours}");
    postgres.until(&format!("({kinds}) = 'client backend true, walsender true'")).await;
}

#[tokio::test]
async fn tls_is_required_until_the_server_has_it_and_any_certificate_will_do() {
    let mut postgres = Postgres::start().await;
    let mut project = Project::start(postgres.fields(json!({"ssl_enforced": true})), "").await;
    expect_refusal(&mut project, UNAVAILABLE, &["ssl_enforced set to false"]).await;

    serve_tls(&mut postgres, "elsewhere.test", &authority()).await;
    postgres.allow_all().await;
    until_delivered(&project.tenant, &postgres).await;
    expect_only_tls(&postgres).await;
}

#[tokio::test]
async fn verification_takes_only_a_certificate_from_the_tenants_authority() {
    let mut postgres = Postgres::start().await;
    let (host, trusted) = (postgres.address.ip().to_string(), authority());
    serve_tls(&mut postgres, &host, &trusted).await;
    let trusting = |authority: &Authority| {
        let pem = authority.pem();
        postgres.fields(json!({"ssl_enforced": true, "ssl_verify": true, "ssl_ca_cert": pem}))
    };
    let mut project = Project::start(trusting(&authority()), "").await;
    expect_refusal(&mut project, UNAVAILABLE, &["certificate", "ssl_ca_cert"]).await;

    project.dev.admin.update(SHOP, trusting(&trusted)).await;
    postgres.allow_all().await;
    Listener::join(&project.tenant).await.expect_delivery(&postgres, 1).await;
    expect_only_tls(&postgres).await;
}

#[tokio::test]
async fn verification_refuses_a_certificate_for_another_host() {
    let (mut postgres, trusted) = (Postgres::start().await, authority());
    serve_tls(&mut postgres, "elsewhere.test", &trusted).await;
    let settings = json!({"ssl_enforced": true, "ssl_verify": true, "ssl_ca_cert": trusted.pem()});
    let mut project = Project::start(postgres.fields(settings), "").await;
    expect_refusal(&mut project, UNAVAILABLE, &["not valid for name", "ssl_verify"]).await;
}
