"""The real loop, scheduler and fleet on a virtual clock. Only the executor and the network are made up."""
