//! The rules for what in the cloud is a Service's own.

use kubelane_controller::{Intent, Node, Service};

use crate::{
    names,
    resources::{Balancer, FloatingIp, Listener, Member, Pool, Tree, moment, service_tags},
    scope::{Scope, published, requested},
    wanted::annotations,
};

impl Scope<'_> {
    pub fn is_owner(&self, balancer: &Balancer) -> bool {
        self.balancer_names().any(|name| *name == balancer.name)
    }

    pub fn is_own_tag(&self, tag: &str) -> bool {
        tag == self.name || self.former_name.as_deref() == Some(tag)
    }

    pub fn has_own_tag(&self, tags: &[String]) -> bool {
        tags.iter().any(|tag| self.is_own_tag(tag))
    }

    /// Whether this cluster made the balancer. None if it does not say.
    pub fn made_here(&self, balancer: &Balancer) -> Option<bool> {
        balancer.cluster_id().map(|id| id == self.cluster.id)
    }

    /// Whether we made the balancer for this Service. A lost answer can leave more than one.
    pub fn is_twin(&self, balancer: &Balancer) -> bool {
        balancer.name == self.name && self.made_here(balancer) == Some(true)
    }

    pub fn owns_listener(&self, balancer: &Balancer, listener: &Listener) -> bool {
        let untagged = listener.tags.iter().all(String::is_empty);
        let retagged = service_tags(&listener.tags).next().is_none()
            && names::is_child(&listener.name, "listener", &self.name);
        self.has_own_tag(&listener.tags) || retagged || (untagged && self.is_owner(balancer))
    }

    pub fn listeners<'t>(&self, tree: &'t Tree) -> Vec<&'t Listener> {
        tree.listeners.iter().filter(|l| self.owns_listener(&tree.balancer, l)).collect()
    }

    /// A pool with no listener is known by its name alone.
    pub fn names_pool(&self, pool: &Pool) -> bool {
        self.balancer_names().any(|name| names::is_child(&pool.name, "pool", name))
    }

    /// The pools that serve only the Service's listeners, and those it left detached.
    pub fn pools<'t>(&self, tree: &'t Tree) -> Vec<&'t Pool> {
        let own = self.listeners(tree);
        let is_own = |pool: &&Pool| {
            let mut users = tree.listeners.iter().filter(|listener| {
                listener.default_pool_id.as_ref() == Some(&pool.id)
                    || pool.listeners.iter().any(|link| link.id == listener.id)
            });
            let serves = own.iter().any(|l| l.default_pool_id.as_ref() == Some(&pool.id));
            match serves {
                true => users.all(|user| own.iter().any(|listener| listener.id == user.id)),
                false => users.next().is_none() && self.names_pool(pool),
            }
        };
        tree.pools.iter().filter(is_own).collect()
    }

    /// Whether another Service depends on the balancer.
    pub fn is_shared(&self, tree: &Tree) -> bool {
        let listeners = tree.listeners.iter().flat_map(|listener| service_tags(&listener.tags));
        let mut tags = service_tags(&tree.balancer.tags).chain(listeners);
        // An owner need not carry a tag.
        let is_live_owner = |other: &Service| {
            let names =
                [names::balancer(&self.cluster.name, &other.name), names::legacy_balancer(other)];
            other.intent != Intent::Remove && names.contains(&tree.balancer.name)
        };
        tags.any(|tag| !self.is_own_tag(tag))
            || (!self.is_owner(&tree.balancer) && self.others().any(is_live_owner))
    }

    pub fn names_by_id(&self, balancer: &Balancer) -> bool {
        self.balancer_id() == Some(&balancer.id)
    }

    /// Tells a balancer of this cluster from one of another cluster with the same name.
    pub fn recognises(&self, tree: &Tree) -> bool {
        self.status_vouches_for(tree) || tree.reaches_nodes
    }

    /// A floating IP is unique. A VIP may be in any network, so the id has to agree.
    pub fn status_vouches_for(&self, tree: &Tree) -> bool {
        let floating = tree.floating.as_ref().and_then(|floating| floating.floating_ip_address);
        floating.is_some_and(|address| published(self.service).contains(&address))
            || (self.names_by_id(&tree.balancer) && self.publishes(tree))
    }

    /// The members that have a node's address, and its name or the Service's node port. That is
    /// no proof yet: installers give every cluster the same names and addresses.
    pub fn lookalikes<'t>(&self, tree: &'t Tree) -> Vec<(&'t Member, &Node)> {
        let pair = |member: &'t Member| {
            let has_address = |node: &&Node| {
                node.addresses.iter().any(|(_, address)| member.address == Some(*address))
            };
            let node = self.cluster.nodes.iter().map(AsRef::as_ref).find(has_address)?;
            let named = member.name == node.name
                || member.name.starts_with(&format!("member_{}_", node.name));
            let on_port =
                self.service.ports.iter().any(|p| p.node_port == Some(member.protocol_port));
            (named || on_port).then_some((member, node))
        };
        self.pools(tree).into_iter().flat_map(|pool| &pool.members).filter_map(pair).collect()
    }

    /// Whether only its members speak for a balancer, while the id names another. That is enough
    /// to report it, but not to delete it.
    pub fn is_doubtful(&self, tree: &Tree) -> bool {
        self.rests_on_status(&tree.balancer) && !self.publishes(tree)
    }

    /// Whether the balancer bears no mark of this cluster, and the id names another.
    pub fn rests_on_status(&self, balancer: &Balancer) -> bool {
        self.balancer_id().is_some_and(|id| id != balancer.id)
            && self.made_here(balancer).is_none()
            && balancer.name != self.legacy_name
    }

    /// Whether the balancer bears our name but serves another cluster. The id annotation can lead
    /// to one, since it is copied with the manifest.
    pub fn is_namesake(&self, tree: &Tree) -> bool {
        let balancer = &tree.balancer;
        let has_members = || self.pools(tree).iter().any(|pool| !pool.members.is_empty());
        let ours = self.made_here(balancer).unwrap_or_else(|| {
            let blank = !has_members() && !tree.elsewhere;
            balancer.name == self.legacy_name || blank || self.recognises(tree)
        });
        self.is_owner(balancer) && !ours
    }

    pub fn is_own_cluster(&self, name: &str) -> bool {
        name == self.cluster.name || self.service.annotation(annotations::RENAME) == Some(name)
    }

    /// Whether the floating IP was allocated for this Service, or for the balancer's owner.
    pub fn allocated(&self, floating: &FloatingIp, balancer: Option<&Balancer>) -> bool {
        let owner = balancer.and_then(|balancer| {
            let by_name = names::parse_balancer(&balancer.name);
            by_name.or_else(|| names::parse_balancer_description(&balancer.description))
        });
        let described = names::parse_floating_description(&floating.description);
        floating.description == names::floating_description(&self.cluster.name, &self.service.name)
            || described.is_some_and(|(cluster, service)| {
                let of_owner = owner.is_some_and(|(_, owner)| owner == service);
                self.is_own_cluster(cluster) && (service == self.service.name || of_owner)
            })
    }

    pub fn may_delete(&self, floating: &FloatingIp, balancer: Option<&Balancer>) -> bool {
        let address = floating.floating_ip_address;
        let predates = |time: Option<i64>| {
            moment(&floating.created_at).zip(time).is_some_and(|(made, time)| made < time)
        };
        // An earlier Service of the same name kept it, and this one only borrows it. One age alone
        // does not tell: balancers are rebuilt, and Services are restored.
        let before_service = predates(Some(self.service.created));
        let borrowed = match balancer {
            Some(balancer) => {
                predates(moment(&balancer.created_at))
                    && (before_service || address == self.requested())
            }
            None => before_service,
        };
        // Another namespace cannot lie in wait for an address that is in use.
        let awaited = self.others().any(|other| {
            let near = other.name.namespace() == self.service.name.namespace();
            let asks = address.is_some() && requested(other) == address;
            asks && other.intent != Intent::Remove && (near || floating.port_id.is_none())
        });
        !self.keeps_floating_ip() && !borrowed && !awaited && self.allocated(floating, balancer)
    }
}
