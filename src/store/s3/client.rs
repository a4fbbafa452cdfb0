//! An S3 client from the AWS chain of settings, and from KServe's variables.

use std::time::Duration;

use aws_config::{BehaviorVersion, Region, retry::RetryConfig, timeout::TimeoutConfig};
use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::{
    Client,
    config::{
        ConfigBag, Intercept, ProvideCredentials, RequestChecksumCalculation,
        ResponseChecksumValidation, RuntimeComponents, SharedHttpClient,
        interceptors::BeforeTransmitInterceptorContextMut,
    },
    error::{BoxError, DisplayErrorContext},
};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{self, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use berth_core::{
    bad_input,
    error::{Error, Result},
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::source::variable;

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    /// `None` for AWS itself.
    pub endpoint: Option<String>,
    /// Whether requests go unsigned, though nobody asked for that.
    pub lacks_credentials: bool,
}

fn is_set_to(name: &str, spellings: [&str; 2]) -> bool {
    variable(name).is_some_and(|value| spellings.contains(&value.to_lowercase().as_str()))
}

pub async fn connect(region: Option<String>) -> Result<Connection> {
    for name in ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"] {
        if let Some(host) = variable(name).filter(|url| !url.contains("://")) {
            return Err(bad_input!("{name} is {host}").advise("start it with http:// or https://"));
        }
    }
    let trusted = tls_context()?;
    // The addresses that give a container or an instance its credentials are plain HTTP, and local.
    let https_proxy = ["HTTPS_PROXY", "https_proxy"].into_iter().find_map(variable);
    let for_credentials = https_proxy.and_then(|url| ProxyConfig::https(url).ok());
    let exempt = ["NO_PROXY", "no_proxy"].into_iter().find_map(variable).unwrap_or_default();
    let for_credentials =
        for_credentials.map_or(ProxyConfig::disabled(), |proxy| proxy.no_proxy(exempt));
    let credentials_client = http_client(trusted.clone(), for_credentials);
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(Duration::from_secs(5))
        .read_timeout(Duration::from_secs(30));
    let retries = RetryConfig::standard()
        .with_max_attempts(4)
        .with_initial_backoff(Duration::from_millis(200));
    let loader = || {
        let mut loader = aws_config::defaults(BehaviorVersion::latest())
            .http_client(credentials_client.clone())
            .timeout_config(timeouts.clone().build());
        if variable("AWS_MAX_ATTEMPTS").or(variable("AWS_RETRY_MODE")).is_none() {
            loader = loader.retry_config(retries.clone());
        }
        if let Some(region) = &region {
            loader = loader.region(Region::new(region.clone()));
        }
        loader
    };
    let is_anonymous = is_set_to("awsAnonymousCredential", ["true", "1"]);
    let mut shared = if is_anonymous { loader().no_credentials() } else { loader() }.load().await;
    // Web identity needs a region too, so the fallback goes in before the chain is built.
    let region = shared.region().cloned().unwrap_or(Region::from_static("us-east-1"));
    if shared.region().is_none() && !is_anonymous {
        shared = loader().region(region.clone()).load().await;
    }
    let mut lacks_credentials = false;
    if let Some(chain) = shared.credentials_provider()
        && let Err(error) = chain.provide_credentials().await
    {
        if !matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
            let cause = DisplayErrorContext(&error).to_string();
            return Err(bad_input!("cannot get AWS credentials")
                .advise(cause.split(" (").next().unwrap_or(&cause)));
        }
        lacks_credentials = true;
        tracing::info!("no AWS credentials were found, so S3 is read anonymously");
        shared = loader().region(region.clone()).no_credentials().load().await;
    }

    let scheme = if is_set_to("S3_USE_HTTPS", ["0", "false"]) { "http" } else { "https" };
    let kserve_endpoint = variable("S3_ENDPOINT")
        .map(|host| if host.contains("://") { host } else { format!("{scheme}://{host}") });
    let endpoint = variable("AWS_ENDPOINT_URL_S3")
        .or(shared.endpoint_url().map(str::to_owned))
        .or(kserve_endpoint);
    let mut config = aws_sdk_s3::config::Builder::from(&shared)
        .http_client(http_client(trusted, ProxyConfig::from_env()))
        .region(region)
        .accelerate(is_set_to("S3_USE_ACCELERATE", ["true", "1"]))
        // Not every S3 server reads the newer checksums.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        // A range has no checksum of its own.
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if is_set_to("AWS_REQUEST_PAYER", ["requester", "true"]) {
        config = config.interceptor(RequesterPays);
    }
    // KServe names AWS's global address, where only the SDK's own choice reaches every region.
    if endpoint.as_deref() == Some("https://s3.amazonaws.com") {
        config.set_endpoint_url(None);
    } else if let Some(endpoint) = &endpoint {
        config = config
            .endpoint_url(endpoint)
            .force_path_style(!is_set_to("S3_USER_VIRTUAL_BUCKET", ["true", "1"]));
    }
    Ok(Connection { client: Client::from_conf(config.build()), endpoint, lacks_credentials })
}

#[derive(Debug)]
struct RequesterPays;

impl Intercept for RequesterPays {
    fn name(&self) -> &'static str {
        "RequesterPays"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        context.request_mut().headers_mut().insert("x-amz-request-payer", "requester");
        Ok(())
    }
}

/// As the SDK makes its own, which would bring aws-lc.
fn http_client(trusted: TlsContext, proxy: ProxyConfig) -> SharedHttpClient {
    aws_smithy_http_client::Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector = Connector::builder()
            .tls_provider(tls::Provider::Rustls(CryptoMode::Ring))
            .tls_context(trusted.clone())
            .proxy_config(proxy.clone());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(RuntimeComponents::sleep_impl));
        connector.build()
    })
}

fn tls_context() -> Result<TlsContext> {
    if is_set_to("S3_VERIFY_SSL", ["0", "false"]) {
        tracing::warn!(
            "S3_VERIFY_SSL has no effect: certificates are always checked; name your own in AWS_CA_BUNDLE"
        );
    }
    let mut trusted = TrustStore::default();
    if let Some(bundle) = variable("AWS_CA_BUNDLE") {
        let unusable =
            |cause: &dyn std::fmt::Display| bad_input!("AWS_CA_BUNDLE names {bundle}: {cause}");
        let pem = std::fs::read_to_string(&bundle).map_err(|error| unusable(&error))?;
        let certificates: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
        let certificates = certificates.map_err(|error| unusable(&error))?;
        // The SDK would panic at one that is damaged.
        if !matches!(RootCertStore::empty().add_parsable_certificates(certificates), (1.., 0)) {
            return Err(unusable(&"it holds no PEM certificate, or a damaged one"));
        }
        trusted = trusted.with_pem_certificate(pem);
    }
    let context = TlsContext::builder().with_trust_store(trusted).build();
    context.map_err(|error| Error::internal(format!("cannot set up TLS: {error}")))
}
