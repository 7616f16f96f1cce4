//! ARM's error replies.

use serde_json::{Value, json};

pub type Result<T = ()> = std::result::Result<T, Refusal>;

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub status: u16,
    pub code: String,
    pub message: String,
    pub details: Option<Value>,
}

impl Refusal {
    pub fn new(status: u16, code: &str, message: impl Into<String>) -> Self {
        Self { status, code: code.into(), message: message.into(), details: None }
    }

    pub(super) fn with_details(self, details: Value) -> Self {
        Self { details: Some(details), ..self }
    }

    pub(super) fn body(&self) -> Value {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(details) = &self.details {
            error["details"] = details.clone();
        }
        json!({"error": error})
    }

    /// The least that ARM might say where nobody has quoted its reply.
    pub(super) fn vague(self) -> Self {
        if self.code == "DnsRecordInUse" {
            Self { code: "DNSRecordInUse".into(), ..self }
        } else if self.status != 400 || CONFIRMED.contains(&self.code.as_str()) {
            self
        } else {
            Self::new(400, "BadRequest", "The request is invalid.")
        }
    }
}

/// Answers 400 with this code and message.
macro_rules! refuse {
    ($code:expr, $($message:tt)+) => {
        return Err($crate::arm::Refusal::new(400, $code, format!($($message)+)))
    };
}

/// Refuses unless the condition holds.
macro_rules! demand {
    ($condition:expr, $code:expr, $($message:tt)+) => {
        if !$condition {
            refuse!($code, $($message)+);
        }
    };
}

const CONFIRMED: [&str; 36] = [
    "AllNicIpConfigurationsOfLbBackendPoolOnVMScaleSetMustHaveSamePrivateIpAddressVersion",
    "CannotMixIPBasedAddressesAndIPConfigurationsOnLoadBalancerBackendAddressPool",
    "CannotUseInactiveHealthProbe",
    "DeletingAllIpConfigsInLoadbalancerNotSupported",
    "DifferentSkuLoadBalancersAndPublicIPAddressNotAllowed",
    "DuplicateResourceName",
    "FrontendIPConfigHasBothSubnetAndPublicIP",
    "InvalidExtendedLocation",
    "InvalidParameter",
    "InvalidResourceReference",
    "IpBasedLbShouldHaveVnetPropertyEitherOnPoolOrBackendAddressLevel",
    "LoadBalancerFrontendIPConfigurationCountLimitReached",
    "LoadBalancerInUseByVirtualMachineScaleSet",
    "LoadBalancerRuleCountLimitReachedForNic",
    "LoadBalancerWithoutFrontendIPCantHaveChildResources",
    "LoadBalancingRuleBackendAdressPoolAndBackendAddressPoolsCannotBeSetAtTheSameTimeWithDifferentValue",
    "LoadBalancingRuleMustDisableSNATSinceSameFrontendIPConfigurationIsReferencedByOutboundRule",
    "MissingApiVersionParameter",
    "ModificationOfNICIpConfigBackendPoolNotSupported",
    "MultipleIpConfigsRequestSamePrivateIpAddress",
    "OverlappingSubnetsNotPermittedInSecurityRule",
    "PrivateIPAddressIsAllocated",
    "PrivateIPAddressNotInSubnet",
    "PrivateLinkServiceIsNotSupportedForIPBasedLoadBalancer",
    "PublicIPAddressCannotBeDeleted",
    "PublicIPAndLBSkuDoNotMatch",
    "PublicIPCountLimitReached",
    "PublicIPReferencedByMultipleIPConfigs",
    "ReferencedResourceNotProvisioned",
    "RulesOfSameLoadBalancerTypeUseSameBackendPortProtocolAndIPConfig",
    "RulesUseSameBackendPortProtocolAndPool",
    "RulesUseSameBackendPortProtocolAndPoolAndFrontendIPWithFloatingIPEnabled",
    "SecurityRuleConflict",
    "SubnetIsFull",
    "VMScaleSetCannotReferenceLoadbalancerWhenLargeScaleOrCrossAZ",
    "VMScaleSetCannotUseMultipleLoadBalancersOfSameType",
];
