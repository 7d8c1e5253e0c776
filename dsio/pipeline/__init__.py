"""From a source to a commit: plan, convert units, reconcile, commit."""
