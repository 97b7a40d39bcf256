//! EKS bearer tokens: a presigned `GetCallerIdentity` URL, which the API server's authenticator calls.

use std::error::Error;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use spotfall_engine::ports::Tokens;
use spotfall_engine::{Fault, FaultKind, Outcome};

use crate::SdkConfig;

const CLUSTER_HEADER: &str = "x-k8s-aws-id";

pub struct EksTokens(SdkConfig);

impl EksTokens {
    pub fn new(config: &SdkConfig) -> Self {
        EksTokens(config.clone())
    }

    async fn presign(&self, cluster: &str) -> Result<String, Box<dyn Error>> {
        let region = self.0.region().ok_or("no Region is set")?.as_ref();
        let identity =
            self.0.credentials_provider().ok_or("there are no credentials")?.provide_credentials().await?.into();
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        // Required, yet ignored: a token is good for 15 minutes whatever this says.
        settings.expires_in = Some(Duration::from_secs(60));
        let parameters = v4::SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name("sts")
            .time(SystemTime::now())
            .settings(settings)
            .build()?;

        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = format!("https://sts.{region}.{domain}/?Action=GetCallerIdentity&Version=2011-06-15");
        let signable =
            SignableRequest::new("GET", &url, [(CLUSTER_HEADER, cluster)].into_iter(), SignableBody::Bytes(&[]))?;
        let mut request = http::Request::get(&url).body(())?;
        sign(signable, &parameters.into())?.into_parts().0.apply_to_request_http1x(&mut request);
        Ok(request.uri().to_string())
    }
}

#[async_trait(?Send)]
impl Tokens for EksTokens {
    async fn token(&self, cluster: &str) -> Outcome<String> {
        let url = self
            .presign(cluster)
            .await
            .map_err(|error| Fault::new(FaultKind::Invalid, format!("sign a token for {cluster}"), error))?;
        Ok(format!("k8s-aws-v1.{}", URL_SAFE_NO_PAD.encode(url)))
    }
}
