# Put cameras.toml and the model in ./config, then run `docker compose up --detach`. See docs/deployment.md.
services:
  patchcanary:
    build: .
    restart: unless-stopped
    volumes:
      - ./config:/config:ro
      - data:/data
    env_file:
      # Raw, so that a $ or a quote in a password stays as it is.
      - path: ./config/passwords.env
        format: raw
        required: false
    ports:
      - "127.0.0.1:8080:8080"
    # Time to end the open incidents and deliver their events.
    stop_grace_period: 30s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local

volumes:
  data:
