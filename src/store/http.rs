//! Connections to web servers, through the proxy that the environment names.

use std::{sync::Arc, time::Duration};

use hyper_util::client::proxy::matcher::Matcher;
use ureq::{
    Agent,
    config::ConfigBuilder,
    tls::{RootCerts, TlsConfig},
    typestate::AgentScope,
};
use url::Url;

/// They follow no redirect, and take no status for an error.
pub struct Agents {
    direct: Agent,
    proxied: Agent,
    proxies: Matcher,
}

type Builder = ConfigBuilder<AgentScope>;

impl Agents {
    pub fn new(with_timeouts: impl Fn(Builder) -> Builder) -> Self {
        let agent = |proxy| {
            #[allow(
                deprecated,
                reason = "the S3 client has ring too, and aws-lc adds minutes to a build"
            )]
            let tls = TlsConfig::builder()
                .root_certs(RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(Arc::new(
                    rustls::crypto::ring::default_provider(),
                ));
            let config = Agent::config_builder()
                .tls_config(tls.build())
                .proxy(proxy)
                .max_redirects(0)
                .http_status_as_error(false)
                .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
                .timeout_connect(Some(Duration::from_secs(10)));
            with_timeouts(config).build().new_agent()
        };
        Self {
            direct: agent(None),
            proxied: agent(ureq::Proxy::try_from_env()),
            proxies: Matcher::from_env(),
        }
    }

    pub fn for_url(&self, url: &Url) -> &Agent {
        let is_proxied =
            url.as_str().parse().is_ok_and(|uri| self.proxies.intercept(&uri).is_some());
        if is_proxied { &self.proxied } else { &self.direct }
    }
}
