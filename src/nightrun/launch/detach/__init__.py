"""`nightrun train --detach`. The command starts a restarter, which starts a supervisor and outlives the command."""
