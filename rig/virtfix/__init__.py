"""Performance patch stacks for KVM hosts and guests, and the rig that proves them."""
