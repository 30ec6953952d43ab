"""Where KV pages outlive their place in the pool: host memory, and a store that workers share."""
