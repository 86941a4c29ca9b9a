apiVersion: v2
name: belfry
description: "A realtime server for Supabase clients: Broadcast, Presence and Postgres Changes"
type: application
version: 0.1.0
appVersion: "0.1.0"
# For a pod's index as a label, ordinals that start at 1, and the sleep hook.
kubeVersion: ">=1.30.0-0"
keywords: [realtime, supabase, websocket, postgres]
