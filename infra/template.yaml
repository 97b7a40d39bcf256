AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Spotfall keeps GPU workloads on Amazon EKS on the cheapest capacity, inside caps.

Parameters:
  CreateNetwork:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Make a VPC with a NAT gateway, for the functions and for clusters whose spec names no subnets.
  NetworkCidr:
    Type: String
    Default: 10.80.0.0/16
    AllowedPattern: ^\d+\.\d+\.0\.0/16$
    Description: With CreateNetwork, the VPC's range.
  SubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: >-
      Private subnets of an existing VPC, for the functions that call Kubernetes and for clusters whose spec names none.
      They need a NAT gateway, or VPC endpoints for EKS, EC2, Auto Scaling, CloudFormation, CloudWatch, EventBridge, SQS, DynamoDB and SSM.
  SecurityGroupIds:
    Type: CommaDelimitedList
    Default: ""
    Description: With SubnetIds, security groups that each cluster's security group admits on port 443.
  MaxGpusPerCluster:
    Type: Number
    Default: 64
    MinValue: 0
    Description: No spec's cap and surge together can go above this.
  MaxVcpusPerCluster:
    Type: String
    Default: ""
    AllowedPattern: ^\d{0,9}$
    Description: >-
      No spec's CPU groups together can go above this.
      Empty, it is 1024, or the vCPUs of the cluster's spec in force if that has more.
  AllowedSubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: >-
      The only subnets that a spec may name, or * for any. Fleets launch only in these and the deployment's own.
      Empty, a deployment that has a network creates clusters only in its VPC.
  AllowedSecurityGroupIds:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^(sg-[0-9a-f]+|\*)?$
    Description: The security groups that a spec may add to its nodes, or * for any.
  AllowedNodeRoleArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^(arn:[a-z-]+:iam::\d{12}:role/[\w+=.@/-]+)?$
    Description: Roles of yours that a spec may give its nodes. Whoever writes a spec can act as any of them.
  AllowedImageOwners:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^(\d{12})?$
    Description: Accounts whose AMIs a fleet may launch, beside Amazon's. Whoever writes a spec can read any of those AMIs.
  BlockedInstanceTypes:
    Type: CommaDelimitedList
    Default: ""
    Description: Globs, such as p5.*, that no spec may use.
  PermissionsBoundaryArn:
    Type: String
    Default: ""
    Description: For every role that Spotfall creates for a cluster. By default, one that allows only what those roles are for.
  CreatableClusters:
    Type: String
    Default: "*"
    AllowedPattern: ^[A-Za-z0-9_*-]*$
    Description: A glob of the cluster names that Spotfall may create. Empty, it can only adopt.
  AllowAutoMode:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Whether a spec may create an Auto Mode cluster, whose nodes are outside the ceilings on GPUs, vCPUs and instance types.
  DevicePluginImage:
    Type: String
    Default: nvcr.io/nvidia/k8s-device-plugin:v0.17.4
    Description: The NVIDIA device plugin, for clusters that have none.
  DraDriverImage:
    Type: String
    Default: registry.k8s.io/dra-driver-nvidia/dra-driver-nvidia-gpu:v0.4.1
    Description: NVIDIA's DRA driver, for groups whose gpu_allocation is dra, in clusters that have none.
  NeuronPluginImage:
    Type: String
    Default: public.ecr.aws/neuron/neuron-device-plugin:2.29.16.0
    Description: The Neuron device plugin, for clusters that have none.
  EfaPluginImage:
    Type: String
    Default: 602401143452.dkr.ecr.us-west-2.amazonaws.com/eks/aws-efa-k8s-device-plugin:v0.5.20
    Description: The EFA device plugin, for clusters that have none.
  HelmImage:
    Type: String
    Default: alpine/helm:4.2.0
    Description: An image with Helm 4 on its path. It runs as a cluster administrator, so prefer a copy of your own.
  PrefetchImage:
    Type: String
    Default: public.ecr.aws/docker/library/busybox:1.37.0-musl
    Description: An image with a static BusyBox, for the pods that pull a group's prefetch_images.
  HostedZoneIds:
    Type: CommaDelimitedList
    Default: ""
    Description: The Route 53 zones whose records the default boundary lets service accounts change.
  ReconcileMemorySize:
    Type: Number
    Default: 512
    MinValue: 256
    MaxValue: 10240
    Description: In MB. Lambda gives CPU in proportion, and a whole vCPU at 1769, so raise it for a large cluster.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 7, 14, 30, 90, 180, 365]
  NotificationTopicArn:
    Type: String
    Default: ""
    Description: An SNS topic of yours, for the alarms. Empty, the deployment makes its own.
  NotificationEmail:
    Type: String
    Default: ""
    AllowedPattern: ^([^@\s,;<>]+@[^@\s,;<>]+)?$
    ConstraintDescription: must be one email address. Subscribe any others to the topic at the HealthTopicArn output
    Description: An address to subscribe to that topic. It gets no alarm until the link in SNS's first mail is followed.
  CapAlarmMinutes:
    Type: Number
    Default: 30
    AllowedValues: [10, 15, 30, 60, 120, 240, 480, 1440]
    Description: How long pods may wait at a cap or another limit before an alarm fires.
  FallbackAlarmHours:
    Type: Number
    Default: 6
    MinValue: 1
    MaxValue: 168
    Description: How long On-Demand nodes may stand in for Spot before an alarm fires.

Conditions:
  OwnNetwork: !Equals [!Ref CreateNetwork, "true"]
  InVpc: !Or [!Condition OwnNetwork, !Not [!Equals [!Join ["", !Ref SubnetIds], ""]]]
  OwnBoundary: !Equals [!Ref PermissionsBoundaryArn, ""]
  AutoModeAllowed: !Equals [!Ref AllowAutoMode, "true"]
  HasHostedZones: !Not [!Equals [!Join ["", !Ref HostedZoneIds], ""]]
  HasAllowedSubnets: !Not [!Equals [!Join ["", !Ref AllowedSubnetIds], ""]]
  HasAllowedSecurityGroups: !Not [!Equals [!Join ["", !Ref AllowedSecurityGroupIds], ""]]
  HasAllowedNodeRoles: !Not [!Equals [!Join ["", !Ref AllowedNodeRoleArns], ""]]
  HasAllowedImageOwners: !Not [!Equals [!Join ["", !Ref AllowedImageOwners], ""]]
  MayCreateClusters: !Not [!Equals [!Ref CreatableClusters, ""]]

Globals:
  Function:
    CodeUri: ../functions
    Handler: bootstrap
    Runtime: provided.al2023
    Architectures: [x86_64]
    MemorySize: 128
    # The reconcile lease is set to outlast this.
    Timeout: 30
    LoggingConfig:
      LogFormat: JSON
      LogGroup: !Ref Logs
    Environment:
      Variables:
        DEPLOYMENT: !Ref AWS::StackName
        SPECS_TABLE: !Ref SpecsTable
        STATE_TABLE: !Ref StateTable
        RECONCILE_QUEUE: !Ref ReconcileQueue
        PROVISION_QUEUE: !Ref ProvisionQueue
        DEAD_LETTER_QUEUE: !Ref EventDeadLetters
        CREATABLE_CLUSTERS: !Ref CreatableClusters
        ALLOW_AUTO_MODE: !Ref AllowAutoMode
        MAX_GPUS_PER_CLUSTER: !Ref MaxGpusPerCluster
        MAX_VCPUS_PER_CLUSTER: !Ref MaxVcpusPerCluster
        ALLOWED_SUBNET_IDS: !Join [",", !Ref AllowedSubnetIds]
        ALLOWED_SECURITY_GROUP_IDS: !Join [",", !Ref AllowedSecurityGroupIds]
        ALLOWED_NODE_ROLE_ARNS: !Join [",", !Ref AllowedNodeRoleArns]
        ALLOWED_IMAGE_OWNERS: !Join [",", !Ref AllowedImageOwners]
        BLOCKED_INSTANCE_TYPES: !Join [",", !Ref BlockedInstanceTypes]
        # For `sam local invoke`, whose env file can set only what is declared here.
        LOCAL_ENDPOINT_URL: ""

Resources:
  # The network, the boundary and the tables outlive the stack, as the clusters do.

  Network:
    Type: AWS::CloudFormation::Stack
    Condition: OwnNetwork
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Metadata:
      # sam deploy uploads the local template.
      cfn-lint: {config: {ignore_checks: [W3002]}}
    Properties:
      TemplateURL: network.yaml
      Parameters: {Cidr: !Ref NetworkCidr}

  Boundary:
    Type: AWS::IAM::ManagedPolicy
    Condition: OwnBoundary
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      # AllowAutoMode makes one exception. Changing the description would replace the policy.
      Description: The most that a role made by Spotfall can do. It has no way to create, change, pass or assume a role.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: RolesWhosePoliciesSpotfallChooses
            Effect: Allow
            Action:
              - ec2:*NetworkInterface*
              - ec2:*PrivateIpAddresses
              - ec2:*Volume
              - ec2:CopyVolumes
              - ec2:*Snapshot
              - ec2:EnableFastSnapshotRestores
              - ec2:*SecurityGroup
              - ec2:*SecurityGroupIngress
              - ec2:*Route
              - ec2:*Tags
              - elasticloadbalancing:*
              - autoscaling:Describe*
              - autoscaling:SetDesiredCapacity
              - autoscaling:TerminateInstanceInAutoScalingGroup
              - ecr:BatchGetImage
              - ecr:BatchImportUpstreamImage
              - ecr:GetAuthorizationToken
              - ecr:GetDownloadUrlForLayer
              - eks:Describe*
              - eks-auth:AssumeRoleForPodIdentity
              - kms:DescribeKey
              - iam:CreateServiceLinkedRole
              - elasticfilesystem:Describe*
              - elasticfilesystem:*AccessPoint
              - elasticfilesystem:TagResource
              - ssm:UpdateInstanceInformation
              - ssmmessages:*
            Resource: "*"
            Condition:
              ArnNotLike: {"aws:PrincipalArn": !Sub "arn:*:iam::*:role/${AWS::StackName}-sa-*"}
          - Effect: Allow
            Action: [kms:Encrypt, kms:Decrypt, kms:ListGrants]
            Resource: "*"
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              ArnNotLike: {"aws:PrincipalArn": !Sub "arn:*:iam::*:role/${AWS::StackName}-sa-*"}
          - !If
            - AutoModeAllowed
            - Effect: Allow
              Action: [ec2:CreateFleet, ec2:RunInstances, ec2:CreateLaunchTemplate, iam:AddRoleToInstanceProfile, iam:PassRole]
              Resource: ["arn:*:ec2:*:*:*", "arn:*:iam::*:instance-profile/eks-*", !Sub "arn:*:iam::*:role/${AWS::StackName}-auto-*"]
              Condition:
                ArnLike: {"aws:PrincipalArn": !Sub "arn:*:iam::*:role/${AWS::StackName}-eks-*"}
            - !Ref AWS::NoValue
          # A spec chooses the policies of the `sa` roles, so the rest is all that writing a spec can reach.
          - Effect: Allow
            Action:
              - ec2:Describe*
              - ec2:GetSecurityGroupsForVpc
              - elasticloadbalancing:Describe*
              - acm:ListCertificates
              - acm:DescribeCertificate
              - route53:List*
              - route53:GetChange
              - secretsmanager:ListSecrets
              - ecr:GetAuthorizationToken
              - logs:DescribeLogGroups
            Resource: "*"
          - Effect: Allow
            Action: [s3:List*, s3:GetBucketLocation, s3:GetObject*, s3:PutObject, s3:PutObjectTagging, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::spotfall-${AWS::AccountId}-*
            Condition:
              StringEquals: {"aws:ResourceAccount": !Ref AWS::AccountId}
          - Effect: Allow
            Action: [ecr:*Layer*, ecr:BatchGetImage, ecr:PutImage, ecr:DescribeImages, ecr:DescribeRepositories, ecr:ListImages]
            Resource: !Sub arn:*:ecr:*:${AWS::AccountId}:repository/spotfall-${AWS::AccountId}-*
          - Effect: Allow
            Action: [dynamodb:*Item, dynamodb:Query, dynamodb:Scan, dynamodb:DescribeTable]
            Resource: !Sub arn:*:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${AWS::StackName}.*
          - Effect: Allow
            Action: [kms:Encrypt, kms:Decrypt, kms:DescribeKey]
            Resource: "*"
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:for-pods": !Ref AWS::StackName}
          # EC2 judges a call's source and what it makes apart. A tag in the request must not stand in for the source's.
          - Effect: Allow
            Action: [ec2:CreateSnapshot, ec2:CreateVolume, ec2:DeleteSnapshot]
            Resource: "*"
            Condition:
              StringEquals: {"aws:ResourceTag/ebs.csi.aws.com/cluster-name": "${aws:PrincipalTag/spotfall:cluster}"}
          - Effect: Allow
            Action: ec2:CreateSnapshot
            Resource: arn:*:ec2:*:*:snapshot/*
            Condition:
              StringEquals: {"aws:RequestTag/ebs.csi.aws.com/cluster-name": "${aws:PrincipalTag/spotfall:cluster}"}
          - Effect: Allow
            Action: ec2:CreateVolume
            Resource: arn:*:ec2:*:*:volume/*
            Condition:
              StringEquals: {"aws:RequestTag/ebs.csi.aws.com/cluster-name": "${aws:PrincipalTag/spotfall:cluster}"}
          - Effect: Allow
            Action: [secretsmanager:*Secret, secretsmanager:*SecretValue, secretsmanager:ListSecretVersionIds, secretsmanager:TagResource]
            Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*
          - Effect: Allow
            Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/spotfall/*
          - !If
            - HasHostedZones
            - Effect: Allow
              Action: route53:ChangeResourceRecordSets
              Resource: !Split [",", !Sub ["arn:*:route53:::hostedzone/${Rest}", {Rest: !Join [",arn:*:route53:::hostedzone/", !Ref HostedZoneIds]}]]
            - !Ref AWS::NoValue
          - Sid: WhatALoadBalancerControllerCreates
            Effect: Allow
            Action: [elasticloadbalancing:CreateLoadBalancer, elasticloadbalancing:CreateTargetGroup, ec2:CreateSecurityGroup]
            Resource: "*"
            Condition:
              "Null": {"aws:RequestTag/elbv2.k8s.aws/cluster": "false"}
          - Effect: Allow
            Action: ec2:CreateSecurityGroup
            Resource: arn:*:ec2:*:*:vpc/*
          - Effect: Allow
            Action: elasticloadbalancing:AddTags
            Resource: "*"
            Condition:
              "Null": {"elasticloadbalancing:CreateAction": "false"}
          - Effect: Allow
            Action: ec2:CreateTags
            Resource: "*"
            Condition:
              StringEquals: {"ec2:CreateAction": [CreateSecurityGroup, CreateSnapshot, CreateVolume]}
          - Effect: Allow
            Action: [elasticloadbalancing:*, ec2:*SecurityGroupIngress, ec2:DeleteSecurityGroup, ec2:*Tags]
            Resource: "*"
            Condition:
              "Null": {"aws:ResourceTag/elbv2.k8s.aws/cluster": "false"}
          - Sid: FromLoadBalancersToNodes
            Effect: Allow
            Action: ec2:*SecurityGroupIngress
            Resource: "*"
            Condition:
              StringLike: {"aws:ResourceTag/aws:eks:cluster-name": !Ref CreatableClusters}
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: "*"
            Condition:
              StringEquals: {"iam:AWSServiceName": elasticloadbalancing.amazonaws.com}

  SpecsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{AttributeName: cluster_name, AttributeType: S}]
      KeySchema: [{AttributeName: cluster_name, KeyType: HASH}]
      StreamSpecification: {StreamViewType: KEYS_ONLY}
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}

  StateTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: cluster_name, AttributeType: S}
        - {AttributeName: item, AttributeType: S}
      KeySchema:
        - {AttributeName: cluster_name, KeyType: HASH}
        - {AttributeName: item, KeyType: RANGE}
      TimeToLiveSpecification: {AttributeName: expires_at, Enabled: true}

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  # Queues. Standard, since a FIFO group stalls behind a failure for longer than a Spot notice lasts.

  ReconcileQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 180
      RedrivePolicy: {deadLetterTargetArn: !GetAtt ReconcileDeadLetters.Arn, maxReceiveCount: 5}

  ProvisionQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 540
      RedrivePolicy: {deadLetterTargetArn: !GetAtt ProvisionDeadLetters.Arn, maxReceiveCount: 5}

  # Lambda would retry a direct event after one minute and then two more, and a Spot notice lasts two.
  InterruptionQueue:
    Type: AWS::SQS::Queue
    Properties:
      VisibilityTimeout: 10
      RedrivePolicy: {deadLetterTargetArn: !GetAtt EventDeadLetters.Arn, maxReceiveCount: 18}

  ReconcileDeadLetters:
    Type: AWS::SQS::Queue
    Properties: {MessageRetentionPeriod: 1209600}

  ProvisionDeadLetters:
    Type: AWS::SQS::Queue
    Properties: {MessageRetentionPeriod: 1209600}

  EventDeadLetters:
    Type: AWS::SQS::Queue
    Properties: {MessageRetentionPeriod: 1209600}

  AlarmTopic:
    Type: AWS::SNS::Topic

  Monitoring:
    Type: AWS::CloudFormation::Stack
    Metadata:
      cfn-lint: {config: {ignore_checks: [W3002]}}
    Properties:
      TemplateURL: monitoring.yaml
      Parameters:
        Deployment: !Ref AWS::StackName
        TopicArn: !Ref NotificationTopicArn
        Email: !Ref NotificationEmail
        FallbackHours: !Ref FallbackAlarmHours
        LogGroup: !Ref Logs
        EventDeadLetters: !GetAtt EventDeadLetters.QueueName
        ReconcileDeadLetters: !GetAtt ReconcileDeadLetters.QueueName
        ProvisionDeadLetters: !GetAtt ProvisionDeadLetters.QueueName

  # Functions

  SpecChangeFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: spec-change}
    Properties:
      Role: !GetAtt SpecChangeRole.Arn
      Events:
        Specs:
          Type: DynamoDB
          Properties:
            Stream: !GetAtt SpecsTable.StreamArn
            StartingPosition: TRIM_HORIZON
            BatchSize: 10
            MaximumRetryAttempts: 9
            FunctionResponseTypes: [ReportBatchItemFailures]
            DestinationConfig:
              OnFailure: {Type: SQS, Destination: !GetAtt EventDeadLetters.Arn}

  InterruptionFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: interruption}
    Properties:
      Role: !GetAtt InterruptionRole.Arn
      MemorySize: 256
      # It may not exceed the queue's visibility timeout, which is the wait before a retry.
      Timeout: 10
      Events:
        Instances:
          Type: SQS
          Properties:
            Queue: !GetAtt InterruptionQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]

  SpotRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type: [EC2 Spot Instance Interruption Warning, EC2 Instance Rebalance Recommendation]
      Targets: [{Id: queue, Arn: !GetAtt InterruptionQueue.Arn}]

  InstanceEndingRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type: [EC2 Instance State-change Notification]
        # An instance that fails at launch may go straight from pending to terminated.
        detail: {state: [shutting-down, stopping, terminated]}
      Targets: [{Id: queue, Arn: !GetAtt InterruptionQueue.Arn}]

  LaunchFailureRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.autoscaling]
        detail-type: [EC2 Instance Launch Unsuccessful]
        detail: {AutoScalingGroupName: [{prefix: eks-}]}
      Targets: [{Id: queue, Arn: !GetAtt InterruptionQueue.Arn}]

  MaintenanceRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail: {service: [EC2], eventTypeCategory: [scheduledChange]}
      Targets: [{Id: queue, Arn: !GetAtt InterruptionQueue.Arn}]

  InterruptionQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref InterruptionQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt InterruptionQueue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn: [!GetAtt SpotRule.Arn, !GetAtt InstanceEndingRule.Arn, !GetAtt LaunchFailureRule.Arn, !GetAtt MaintenanceRule.Arn]

  PendingPodsFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: pending-pods}
    Properties:
      Role: !GetAtt PendingPodsRole.Arn
      DeadLetterQueue: {Type: SQS, TargetArn: !GetAtt EventDeadLetters.Arn}
      Events:
        Sweep:
          Type: Schedule
          Properties: {Schedule: rate(1 minute)}
        Alarm:
          Type: EventBridgeRule
          Properties:
            Pattern:
              source: [aws.cloudwatch]
              detail-type: [CloudWatch Alarm State Change]
              detail:
                state: {value: [ALARM]}
                configuration: {metrics: {metricStat: {metric: {dimensions: {ClusterName: [{exists: true}]}}}}}
        Topic:
          Type: SNS
          Properties: {Topic: !Ref AlarmTopic}

  DirectAlarmPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref PendingPodsFunction
      Action: lambda:InvokeFunction
      Principal: lambda.alarms.cloudwatch.amazonaws.com
      SourceAccount: !Ref AWS::AccountId
      SourceArn: !Sub arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:*

  PodWatchFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: pod-watch}
    Properties:
      Role: !GetAtt PodWatchRole.Arn
      # It ends at once unless a spec has pod_watch.
      Timeout: 90
      # The next minute's invocation is the retry.
      EventInvokeConfig: {MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60}
      VpcConfig: !If
        - InVpc
        - SubnetIds: !If [OwnNetwork, !Split [",", !GetAtt Network.Outputs.PrivateSubnetIds], !Ref SubnetIds]
          SecurityGroupIds: !If [OwnNetwork, [!GetAtt Network.Outputs.FunctionSecurityGroupId], !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Events:
        Minute:
          Type: Schedule
          Properties: {Schedule: rate(1 minute)}

  ReconcileFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: reconcile}
    Properties:
      Role: !GetAtt ReconcileRole.Arn
      MemorySize: !Ref ReconcileMemorySize
      # A pass that waits sends itself a delayed message, which Lambda would cut off as a loop.
      RecursiveLoop: Allow
      VpcConfig: !If
        - InVpc
        - SubnetIds: !If [OwnNetwork, !Split [",", !GetAtt Network.Outputs.PrivateSubnetIds], !Ref SubnetIds]
          SecurityGroupIds: !If [OwnNetwork, [!GetAtt Network.Outputs.FunctionSecurityGroupId], !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Events:
        Wakes:
          Type: SQS
          Properties:
            Queue: !GetAtt ReconcileQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]

  ProvisionFunction:
    Type: AWS::Serverless::Function
    DependsOn: AccessEntriesPolicy
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: provision}
    Properties:
      Role: !GetAtt ProvisionRole.Arn
      MemorySize: 256
      # The provision lease is set to outlast this.
      Timeout: 90
      RecursiveLoop: Allow
      VpcConfig: !If
        - InVpc
        - SubnetIds: !If [OwnNetwork, !Split [",", !GetAtt Network.Outputs.PrivateSubnetIds], !Ref SubnetIds]
          SecurityGroupIds: !If [OwnNetwork, [!GetAtt Network.Outputs.FunctionSecurityGroupId], !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Environment:
        Variables:
          PROVISION_ROLE: !GetAtt ProvisionRole.Arn
          RECONCILE_ROLE: !GetAtt ReconcileRole.Arn
          POD_WATCH_ROLE: !GetAtt PodWatchRole.Arn
          FOUNDATION_ROLE: !GetAtt FoundationRole.Arn
          PERMISSIONS_BOUNDARY: !If [OwnBoundary, !Ref Boundary, !Ref PermissionsBoundaryArn]
          SUBNET_IDS: !If [OwnNetwork, !GetAtt Network.Outputs.PrivateSubnetIds, !Join [",", !Ref SubnetIds]]
          SECURITY_GROUP_IDS: !If [OwnNetwork, !GetAtt Network.Outputs.FunctionSecurityGroupId, !Join [",", !Ref SecurityGroupIds]]
          DEVICE_PLUGIN_IMAGE: !Ref DevicePluginImage
          DRA_DRIVER_IMAGE: !Ref DraDriverImage
          NEURON_PLUGIN_IMAGE: !Ref NeuronPluginImage
          EFA_PLUGIN_IMAGE: !Ref EfaPluginImage
          HELM_IMAGE: !Ref HelmImage
          PREFETCH_IMAGE: !Ref PrefetchImage
          HEALTH_TOPIC: !GetAtt Monitoring.Outputs.HealthTopicArn
          FALLBACK_ALARM_HOURS: !Ref FallbackAlarmHours
          CAP_ALARM_MINUTES: !Ref CapAlarmMinutes
      Events:
        Wakes:
          Type: SQS
          Properties:
            Queue: !GetAtt ProvisionQueue.Arn
            BatchSize: 10
            FunctionResponseTypes: [ReportBatchItemFailures]

  # Roles: one for each function, and one that CloudFormation builds foundations with.

  CommonPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: What every Spotfall function does, which is to log, wake a pass and set a bad record aside.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: !GetAtt Logs.Arn
          - Effect: Allow
            Action: sqs:SendMessage
            Resource: [!GetAtt ReconcileQueue.Arn, !GetAtt EventDeadLetters.Arn]

  SpecChangeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref CommonPolicy]
      Policies:
        - PolicyName: spec-change
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [dynamodb:DescribeStream, dynamodb:GetRecords, dynamodb:GetShardIterator]
                Resource: !GetAtt SpecsTable.StreamArn
              - Effect: Allow
                Action: [dynamodb:ListStreams, ec2:DescribeInstanceTypes]
                Resource: "*"
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt SpecsTable.Arn
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem]
                Resource: !GetAtt StateTable.Arn
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt ProvisionQueue.Arn

  InterruptionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref CommonPolicy]
      Policies:
        - PolicyName: interruption
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt InterruptionQueue.Arn
              - Effect: Allow
                Action: [ec2:DescribeInstances, autoscaling:DescribeAutoScalingGroups]
                Resource: "*"
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:PutItem]
                Resource: !GetAtt StateTable.Arn

  PendingPodsRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref CommonPolicy]
      Policies:
        - PolicyName: pending-pods
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: dynamodb:Scan
                Resource: !GetAtt SpecsTable.Arn
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt ProvisionQueue.Arn

  PodWatchRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns:
        - !Ref CommonPolicy
        - !If [InVpc, !Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole", !Ref AWS::NoValue]
      Policies:
        - PolicyName: pod-watch
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: dynamodb:Scan
                Resource: !GetAtt SpecsTable.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt StateTable.Arn

  ReconcileRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns:
        - !Ref CommonPolicy
        - !Ref LaunchPolicy
        - !Ref AllowedLaunchesPolicy
        - !If [InVpc, !Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole", !Ref AWS::NoValue]
      Policies:
        - PolicyName: reconcile
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt ReconcileQueue.Arn
              - Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt ProvisionQueue.Arn
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:DeleteItem]
                Resource: !GetAtt StateTable.Arn
              - Effect: Allow
                Action: [autoscaling:DescribeAutoScalingGroups, autoscaling:DescribeScalingActivities, ec2:DescribeInstances]
                Resource: "*"
              # Composite alarms are returned only to a caller that may describe all alarms.
              - Effect: Allow
                Action: cloudwatch:DescribeAlarms
                Resource: "*"
              - Effect: Allow
                Action: events:PutEvents
                Resource: !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:event-bus/default
              # Application Recovery Controller names the resource in a condition.
              - Effect: Allow
                Action: arc-zonal-shift:GetManagedResource
                Resource: "*"
                Condition:
                  StringLike: {"arc-zonal-shift:ResourceIdentifier": !Sub "arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*"}
              - Sid: OwnGroupsOnly
                Effect: Allow
                Action:
                  - autoscaling:SetDesiredCapacity
                  - autoscaling:TerminateInstanceInAutoScalingGroup
                  - autoscaling:DetachInstances
                  - autoscaling:SetInstanceProtection
                  - autoscaling:SuspendProcesses
                  - autoscaling:ResumeProcesses
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Sid: OwnInstancesOnly
                Effect: Allow
                Action: ec2:TerminateInstances
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}

  # CreateFleet checks the template and the overrides. What is inside the template is checked as RunInstances, which is
  # never called.
  LaunchPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OwnLaunchTemplatesOnly
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:RunInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          - Sid: NothingWithoutTheTag
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:RunInstances]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:fleet/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
          - Sid: TagsOnCreation
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
            Condition:
              StringEquals: {"ec2:CreateAction": [CreateFleet, RunInstances]}
          # A reservation and its placement group may be shared from another account.
          - Effect: Allow
            Action: [ec2:CreateFleet, ec2:RunInstances]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:capacity-reservation/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:placement-group/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
          - Sid: LimitedByRunInstances
            Effect: Allow
            Action: ec2:CreateFleet
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:image/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/*
          - Sid: AmazonsImages
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:image/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:snapshot/*
            Condition:
              StringEquals: {"ec2:Owner": amazon}
          # On a snapshot, the tag is its owner's consent.
          - Sid: TaggedSnapshotsAndSecurityGroups
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          - Sid: ClusterSecurityGroups
            Effect: Allow
            Action: ec2:RunInstances
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*
            Condition:
              "Null": {"aws:ResourceTag/aws:eks:cluster-name": "false"}
          - Effect: Allow
            Action: iam:PassRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*
            Condition:
              StringLike: {"iam:PassedToService": ec2.amazonaws.com*}
          # EC2 creates it with the caller's rights, at an account's first Spot request.
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/*
            Condition:
              StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}
          # EBS encrypts a fleet's volumes with the caller's rights.
          - Sid: KeysWhoseOwnerAgrees
            Effect: Allow
            Action: [kms:CreateGrant, kms:Decrypt, kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext, kms:ReEncryptFrom, kms:ReEncryptTo]
            Resource: !Sub arn:${AWS::Partition}:kms:${AWS::Region}:${AWS::AccountId}:key/*
            Condition:
              StringEquals:
                aws:ResourceTag/spotfall:managed-by: !Ref AWS::StackName
                kms:ViaService: !Sub ec2.${AWS::Region}.amazonaws.com

  # The stack parameters' lists, in a policy of their own so that they have all of its 6,144 characters.
  AllowedLaunchesPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: Subnets
            Effect: Allow
            Action: [ec2:CreateFleet, ec2:RunInstances]
            Resource: !If
              - HasAllowedSubnets
              - !Split [",", !Sub ["arn:*:ec2:*:*:subnet/${Rest}", {Rest: !Join [",arn:*:ec2:*:*:subnet/", !Ref AllowedSubnetIds]}]]
              - arn:*:ec2:*:*:subnet/*
          - !If
            - InVpc
            - Sid: TheDeploymentsSubnets
              Effect: Allow
              Action: [ec2:CreateFleet, ec2:RunInstances]
              Resource: !Split
                - ","
                - !Sub
                  - arn:*:ec2:*:*:subnet/${Rest}
                  - Rest: !Join [",arn:*:ec2:*:*:subnet/", !If [OwnNetwork, !Split [",", !GetAtt Network.Outputs.PrivateSubnetIds], !Ref SubnetIds]]
            - !Ref AWS::NoValue
          - !If
            - HasAllowedSecurityGroups
            - Effect: Allow
              Action: ec2:RunInstances
              Resource: !Split [",", !Sub ["arn:*:ec2:*:*:security-group/${Rest}", {Rest: !Join [",arn:*:ec2:*:*:security-group/", !Ref AllowedSecurityGroupIds]}]]
            - !Ref AWS::NoValue
          - !If
            - HasAllowedImageOwners
            - Effect: Allow
              Action: ec2:RunInstances
              Resource: arn:*:ec2:*:*:image/*
              Condition:
                StringEquals: {"ec2:Owner": !Ref AllowedImageOwners}
            - !Ref AWS::NoValue
          # The snapshots behind another account's images. This account's own still need the tag.
          - !If
            - HasAllowedImageOwners
            - Effect: Allow
              Action: ec2:RunInstances
              Resource: arn:*:ec2:*:*:snapshot/*
              Condition:
                StringEquals: {"ec2:Owner": !Ref AllowedImageOwners}
                StringNotEquals: {"ec2:Owner": !Ref AWS::AccountId}
            - !Ref AWS::NoValue
          - !If
            - HasAllowedNodeRoles
            - Effect: Allow
              Action: iam:PassRole
              Resource: !Ref AllowedNodeRoleArns
              Condition:
                StringLike: {"iam:PassedToService": ec2.amazonaws.com*}
            - !Ref AWS::NoValue

  ProvisionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns:
        - !Ref CommonPolicy
        - !Ref FoundationStacksPolicy
        - !Ref FleetProvisioningPolicy
        - !If [InVpc, !Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole", !Ref AWS::NoValue]
      # A role's inline policies may have 10,240 characters in all, so the rest of its rights are managed policies.
      Policies:
        - PolicyName: provision
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes, sqs:SendMessage]
                Resource: !GetAtt ProvisionQueue.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt SpecsTable.Arn
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:DeleteItem]
                Resource: !GetAtt StateTable.Arn
              - Effect: Allow
                Action:
                  - autoscaling:DescribeAutoScalingGroups
                  - ec2:DescribeSubnets
                  - ec2:DescribeSecurityGroups
                  - ec2:DescribeInstanceTypes
                  - ec2:DescribeInstanceTypeOfferings
                  - ec2:DescribeSpotPriceHistory
                  - ec2:DescribeCapacityReservations
                  - ec2:DescribePlacementGroups
                  - pricing:GetProducts
                  - ec2:DescribeLaunchTemplates
                Resource: "*"
              - Sid: AnyClusterSoThatStatusCanAskForTheTag
                Effect: Allow
                Action: eks:DescribeCluster
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*
              # The owner's tag is the consent.
              - Sid: AdoptedClustersOnly
                Effect: Allow
                Action: [eks:ListNodegroups, eks:CreateNodegroup, eks:TagResource]
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
                  # An adopted cluster must not be turned into a created one.
                  "Null": {"aws:RequestTag/spotfall:created-by": "true"}
              - Effect: Allow
                Action: eks:DescribeNodegroup
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/*
              - Sid: TagsOnCreation
                Effect: Allow
                Action: eks:TagResource
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/*/spotfall-*/*
                Condition:
                  StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
              - Sid: OwnNodeGroupsOnly
                Effect: Allow
                Action: [eks:UpdateNodegroupConfig, eks:DeleteNodegroup]
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/*/spotfall-*/*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: [autoscaling:CreateOrUpdateTags, autoscaling:DeleteTags]
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*
                Condition:
                  StringLike: {"aws:ResourceTag/eks:nodegroup-name": spotfall-*}
              - Sid: CapacityRebalancingOfOwnGroups
                Effect: Allow
                Action: [autoscaling:UpdateAutoScalingGroup, autoscaling:SetInstanceProtection]
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: [ec2:CreateLaunchTemplate, ec2:CreatePlacementGroup]
                Resource:
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:placement-group/*
                Condition:
                  StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: ec2:DeletePlacementGroup
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:placement-group/*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Sid: OwnLaunchTemplatesOnly
                Effect: Allow
                Action: [ec2:DeleteLaunchTemplate, ec2:RunInstances]
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/*
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
                Condition:
                  StringEquals: {"ec2:CreateAction": [CreateLaunchTemplate, CreatePlacementGroup, RunInstances]}
              # The next five are never called. EKS checks that whoever creates a node group holds them.
              - Effect: Allow
                Action: ec2:RunInstances
                NotResource: !Sub arn:${AWS::Partition}:ec2:*:*:launch-template/*
                Condition:
                  ArnLike:
                    ec2:LaunchTemplate: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/*
              - Effect: Allow
                Action:
                  - ec2:DescribeLaunchTemplateVersions
                  - ec2:DescribeKeyPairs
                  - ec2:DescribeRouteTables
                  - ec2:DescribeVpcs
                Resource: "*"
              - Effect: Allow
                Action: [iam:GetRole, iam:ListAttachedRolePolicies, iam:PassRole]
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*
              - Effect: Allow
                Action: iam:GetRole
                Resource:
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/AWSServiceRoleForAmazonEKSNodegroup
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/eks-nodegroup.amazonaws.com/*
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/*
                Condition:
                  StringEquals: {"iam:AWSServiceName": eks-nodegroup.amazonaws.com}

  FoundationStacksPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - cloudformation:DescribeStacks
              - cloudformation:CreateStack
              - cloudformation:UpdateStack
              - cloudformation:ContinueUpdateRollback
              - cloudformation:DeleteStack
              # Never called. CloudFormation checks them for the tags of a stack that is created or updated.
              - cloudformation:TagResource
              - cloudformation:UntagResource
            Resource: !Sub arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${AWS::StackName}-foundation-*/*
          - Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt FoundationRole.Arn
            Condition:
              StringEquals: {"iam:PassedToService": cloudformation.amazonaws.com}

  # What fleets and a group's own node role add to the provision role.
  FleetProvisioningPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [ec2:DescribeImages, ec2:DescribeInstances]
            Resource: "*"
          - Sid: ParametersThatNameImages
            Effect: Allow
            Action: ssm:GetParameter
            Resource:
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:*:parameter/aws/service/eks/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:*:parameter/aws/service/bottlerocket/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${AWS::StackName}/*
          - Sid: OwnInstancesOnly
            Effect: Allow
            Action: ec2:TerminateInstances
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          - Sid: NodeRolesAsNodesOnly
            Effect: Allow
            Action: eks:CreateAccessEntry
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName, "eks:accessEntryType": EC2_LINUX}
              ArnLike: {"eks:principalArn": !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*"}
          - Sid: TagsOnCreation
            Effect: Allow
            Action: eks:TagResource
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${AWS::StackName}-node-*
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
          - Effect: Allow
            Action: eks:DeleteAccessEntry
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${AWS::StackName}-node-*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          # Other nodes may use such a role too, so its entry is neither tagged nor deleted.
          - !If
            - HasAllowedNodeRoles
            - Effect: Allow
              Action: eks:CreateAccessEntry
              Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*
              Condition:
                StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName, "eks:accessEntryType": EC2_LINUX}
                ArnEquals: {"eks:principalArn": !Ref AllowedNodeRoleArns}
            - !Ref AWS::NoValue
          # Never called. EKS checks that whoever creates a node group holds them.
          - !If
            - HasAllowedNodeRoles
            - Effect: Allow
              Action: [iam:GetRole, iam:ListAttachedRolePolicies, iam:PassRole]
              Resource: !Ref AllowedNodeRoleArns
            - !Ref AWS::NoValue

  # Apart from the role, because it names the role.
  AccessEntriesPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref ProvisionRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OwnRolesOnAdoptedClustersOnly
            Effect: Allow
            Action: eks:CreateAccessEntry
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              ArnEquals: {"eks:principalArn": [!GetAtt ProvisionRole.Arn, !GetAtt ReconcileRole.Arn, !GetAtt PodWatchRole.Arn]}
          - Effect: Allow
            Action: [eks:DescribeAccessEntry, eks:ListAssociatedAccessPolicies]
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*
          - Sid: TagsOnCreation
            Effect: Allow
            Action: eks:TagResource
            Resource:
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${ProvisionRole}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${ReconcileRole}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${PodWatchRole}/*
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
          - Effect: Allow
            Action: [eks:UpdateAccessEntry, eks:DeleteAccessEntry]
            Resource:
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${ProvisionRole}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${ReconcileRole}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${PodWatchRole}/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          - Effect: Allow
            Action: eks:AssociateAccessPolicy
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/*/role/${AWS::AccountId}/${ProvisionRole}/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}

  # All that creating clusters adds to the provision role.
  CreatedClustersPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: MayCreateClusters
    Properties:
      Roles: [!Ref ProvisionRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [eks:DescribeClusterVersions, eks:DescribeAddonVersions]
            Resource: "*"
          - Effect: Allow
            Action: eks:CreateCluster
            Resource: "*"
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:created-by": !Ref AWS::StackName}
          # IAM cannot tell tagging at creation from tagging later, so the name is the only limit here.
          - Sid: TagsOnCreation
            Effect: Allow
            Action: eks:TagResource
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${CreatableClusters}
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:created-by": !Ref AWS::StackName}
          - Sid: CreatedClustersOnly
            Effect: Allow
            Action:
              - eks:UpdateClusterConfig
              - eks:UpdateClusterVersion
              - eks:DeleteCluster
              - eks:CreateAccessEntry
              - eks:ListAddons
              - eks:CreateAddon
              - eks:CreatePodIdentityAssociation
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${CreatableClusters}
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:created-by": !Ref AWS::StackName}
          # CreateCluster makes an entry for Auto Mode's node role, when the cluster has no tags to go by yet.
          - !If
            - AutoModeAllowed
            - Effect: Allow
              Action: eks:CreateAccessEntry
              Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${CreatableClusters}
              Condition:
                ArnLike: {"eks:principalArn": !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-auto-*"}
            - !Ref AWS::NoValue
          - Effect: Allow
            Action: eks:DescribeAddon
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:addon/${CreatableClusters}/*
          - Effect: Allow
            Action: eks:TagResource
            Resource:
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:addon/${CreatableClusters}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/${CreatableClusters}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:podidentityassociation/${CreatableClusters}/*
              # Users have seen the tags of a new add-on checked against this.
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:/createaddon
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
          - Effect: Allow
            Action: [eks:UpdateAddon, eks:DeleteAddon, eks:AssociateAccessPolicy, eks:UpdateAccessEntry, eks:DeleteAccessEntry]
            Resource:
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:addon/${CreatableClusters}/*
              - !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/${CreatableClusters}/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          # The rest are never called. EKS checks that the caller holds them.
          - Effect: Allow
            Action:
              - eks:UpdatePodIdentityAssociation
              - eks:DeletePodIdentityAssociation
              - eks:CreateAddon
              - eks:UpdateAddon
              - eks:DeleteAddon
            Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:podidentityassociation/${CreatableClusters}/*
          - Effect: Allow
            Action: [iam:GetRole, iam:ListAttachedRolePolicies, iam:PassRole]
            Resource:
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-eks-*
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-ebs-*
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-efs-*
              - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-auto-*
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/*
            Condition:
              StringEquals: {"iam:AWSServiceName": eks.amazonaws.com}
          - Sid: KeysWhoseOwnerAgrees
            Effect: Allow
            Action: [kms:DescribeKey, kms:CreateGrant]
            Resource: !Sub arn:${AWS::Partition}:kms:${AWS::Region}:${AWS::AccountId}:key/*
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}

  # What the experiment of `spotfall selftest` runs as. No spec can give a node the second tag.
  SelftestRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: fis.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}
              ArnLike: {"aws:SourceArn": !Sub "arn:${AWS::Partition}:fis:${AWS::Region}:${AWS::AccountId}:experiment/*"}
      Policies:
        - PolicyName: selftest
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ec2:SendSpotInstanceInterruptions
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals:
                    aws:ResourceTag/spotfall:managed-by: !Ref AWS::StackName
                    aws:ResourceTag/spotfall:selftest: "true"
              - Effect: Allow
                Action: ec2:DescribeInstances
                Resource: "*"

  # A spec's repositories, tables and file systems, and not what is in them.
  FoundationStoragePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - ecr:CreateRepository
              - ecr:DeleteRepository
              - ecr:DescribeRepositories
              - ecr:GetLifecyclePolicy
              - ecr:DeleteLifecyclePolicy
              - ecr:GetRepositoryPolicy
              - ecr:DeleteRepositoryPolicy
              - ecr:PutImageScanningConfiguration
              - ecr:PutImageTagMutability
              - ecr:ListTagsForResource
              - ecr:TagResource
              - ecr:UntagResource
            Resource: !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/spotfall-${AWS::AccountId}-*
          # The dot keeps it from the deployment's own tables.
          - Effect: Allow
            Action:
              - dynamodb:CreateTable
              - dynamodb:UpdateTable
              - dynamodb:DeleteTable
              - dynamodb:Describe*
              - dynamodb:GetResourcePolicy
              - dynamodb:UpdateContinuousBackups
              - dynamodb:ListTagsOfResource
              - dynamodb:TagResource
              - dynamodb:UntagResource
            Resource: !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${AWS::StackName}.*
          - Effect: Allow
            Action: elasticfilesystem:CreateFileSystem
            Resource: "*"
            Condition:
              StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
          - Sid: TagsOnCreation
            Effect: Allow
            Action: elasticfilesystem:TagResource
            Resource: "*"
            Condition:
              StringEquals: {"elasticfilesystem:CreateAction": CreateFileSystem}
          - Sid: OwnFileSystemsOnly
            Effect: Allow
            Action:
              - elasticfilesystem:UpdateFileSystem
              - elasticfilesystem:UpdateFileSystemProtection
              - elasticfilesystem:DeleteFileSystem
              - elasticfilesystem:DeleteFileSystemPolicy
              - elasticfilesystem:PutBackupPolicy
              - elasticfilesystem:PutLifecycleConfiguration
              - elasticfilesystem:CreateMountTarget
              - elasticfilesystem:DeleteMountTarget
              - elasticfilesystem:TagResource
              - elasticfilesystem:UntagResource
              - elasticfilesystem:DeleteTags
            Resource: "*"
            Condition:
              StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
          # EFS checks that whoever makes or deletes a mount target may do so with its network interface.
          - Effect: Allow
            Action:
              - elasticfilesystem:Describe*
              - elasticfilesystem:ListTagsForResource
              - ec2:DescribeSubnets
              - ec2:DescribeNetworkInterfaces
              - ec2:DescribeNetworkInterfaceAttribute
              - ec2:CreateNetworkInterface
              - ec2:DeleteNetworkInterface
            Resource: "*"
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/*
            Condition:
              StringEquals: {"iam:AWSServiceName": elasticfilesystem.amazonaws.com}

  FoundationRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [!Ref FoundationStoragePolicy]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: cloudformation.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: foundation
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: RolesInsideTheBoundaryOnly
                Effect: Allow
                Action: [iam:CreateRole, iam:PutRolePermissionsBoundary, iam:PutRolePolicy, iam:AttachRolePolicy]
                Resource:
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-eks-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-ebs-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-ca-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-efs-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-auto-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-sa-*
                Condition:
                  ArnEquals:
                    iam:PermissionsBoundary: !If [OwnBoundary, !Ref Boundary, !Ref PermissionsBoundaryArn]
              - Effect: Allow
                Action:
                  - iam:DeleteRole
                  - iam:GetRole
                  - iam:TagRole
                  - iam:UntagRole
                  - iam:ListRoleTags
                  - iam:GetRolePolicy
                  - iam:DeleteRolePolicy
                  - iam:ListRolePolicies
                  - iam:ListAttachedRolePolicies
                  - iam:DetachRolePolicy
                  - iam:UpdateAssumeRolePolicy
                  - iam:UpdateRole
                  - iam:UpdateRoleDescription
                Resource:
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-eks-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-ebs-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-ca-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-efs-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-auto-*
                  - !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-sa-*
              - Effect: Allow
                Action:
                  - iam:CreateInstanceProfile
                  - iam:DeleteInstanceProfile
                  - iam:GetInstanceProfile
                  - iam:AddRoleToInstanceProfile
                  - iam:RemoveRoleFromInstanceProfile
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:instance-profile/${AWS::StackName}-node-*
              - Sid: IntoInstanceProfiles
                Effect: Allow
                Action: iam:PassRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-node-*
                Condition:
                  StringLike: {"iam:PassedToService": ec2.amazonaws.com*}
              - !If
                - HasAllowedNodeRoles
                - Effect: Allow
                  Action: iam:PassRole
                  Resource: !Ref AllowedNodeRoleArns
                  Condition:
                    StringLike: {"iam:PassedToService": ec2.amazonaws.com*}
                - !Ref AWS::NoValue
              - Effect: Allow
                Action:
                  - iam:CreateOpenIDConnectProvider
                  - iam:DeleteOpenIDConnectProvider
                  - iam:GetOpenIDConnectProvider
                  - iam:UpdateOpenIDConnectProviderThumbprint
                  - iam:AddClientIDToOpenIDConnectProvider
                  - iam:RemoveClientIDFromOpenIDConnectProvider
                  - iam:TagOpenIDConnectProvider
                  - iam:UntagOpenIDConnectProvider
                  - iam:ListOpenIDConnectProviderTags
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:oidc-provider/oidc.eks.*
              - Effect: Allow
                Action:
                  - logs:CreateLogGroup
                  - logs:DeleteLogGroup
                  - logs:PutRetentionPolicy
                  - logs:DeleteRetentionPolicy
                  - logs:TagResource
                  - logs:UntagResource
                  - logs:ListTagsForResource
                  - logs:GetDataProtectionPolicy
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/eks/*
              - Effect: Allow
                Action:
                  - logs:DescribeLogGroups
                  - logs:DescribeIndexPolicies
                  - logs:DescribeResourcePolicies
                  - kms:ListAliases
                  - ec2:DescribeInstances
                  - ec2:DescribeSecurityGroups
                  - ec2:DescribeSecurityGroupRules
                  - ec2:DescribeVpcs
                Resource: "*"
              # IAM cannot tell tagging a new key from tagging any other, so this role may delete no key.
              - Effect: Allow
                Action:
                  - kms:CreateKey
                  - kms:TagResource
                  - ec2:CreateSecurityGroup
                  - emr-containers:CreateVirtualCluster
                  - emr-containers:TagResource
                Resource: "*"
                Condition:
                  StringEquals: {"aws:RequestTag/spotfall:managed-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: ec2:CreateSecurityGroup
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:vpc/*
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/*
                Condition:
                  StringEquals: {"ec2:CreateAction": CreateSecurityGroup}
              # These follow CreateKey at once, and a key's tags can take five minutes to count in IAM.
              - Effect: Allow
                Action:
                  - kms:DescribeKey
                  - kms:GetKeyPolicy
                  - kms:GetKeyRotationStatus
                  - kms:EnableKeyRotation
                  - kms:ListResourceTags
                  - kms:CreateAlias
                Resource: !Sub arn:${AWS::Partition}:kms:${AWS::Region}:${AWS::AccountId}:key/*
              - Sid: OwnResourcesOnly
                Effect: Allow
                Action:
                  - kms:TagResource
                  - kms:UntagResource
                  - kms:DeleteAlias
                  - ec2:AuthorizeSecurityGroupIngress
                  - ec2:RevokeSecurityGroupIngress
                  - ec2:AuthorizeSecurityGroupEgress
                  - ec2:RevokeSecurityGroupEgress
                  - ec2:UpdateSecurityGroupRuleDescriptionsIngress
                  - ec2:UpdateSecurityGroupRuleDescriptionsEgress
                  - ec2:DeleteSecurityGroup
                  - emr-containers:DescribeVirtualCluster
                  - emr-containers:DeleteVirtualCluster
                  - emr-containers:ListTagsForResource
                  - emr-containers:TagResource
                  - emr-containers:UntagResource
                  - ec2:CreateTags
                  - ec2:DeleteTags
                Resource: "*"
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:managed-by": !Ref AWS::StackName}
              - Sid: BucketsButNotTheirObjects
                Effect: Allow
                Action: [s3:*Bucket*, s3:*Configuration, s3:TagResource, s3:UntagResource, s3:ListTagsForResource]
                Resource: !Sub arn:${AWS::Partition}:s3:::spotfall-${AWS::AccountId}-*
              - Effect: Allow
                Action: iam:PassRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${AWS::StackName}-sa-*
              # EMR makes its own access entry, with its caller's rights.
              - Sid: CreatedClustersOnly
                Effect: Allow
                Action: [eks:DescribeCluster, eks:CreatePodIdentityAssociation, eks:CreateAccessEntry]
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${CreatableClusters}
                Condition:
                  StringEquals: {"aws:ResourceTag/spotfall:created-by": !Ref AWS::StackName}
              - Effect: Allow
                Action: [eks:*PodIdentityAssociation, eks:TagResource, eks:UntagResource]
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:podidentityassociation/${CreatableClusters}/*
              - Effect: Allow
                Action: [eks:DescribeAccessEntry, eks:DeleteAccessEntry, eks:ListAssociatedAccessPolicies, eks:AssociateAccessPolicy, eks:DisassociateAccessPolicy]
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/${CreatableClusters}/role/${AWS::AccountId}/AWSServiceRoleForAmazonEMRContainers/*
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/*
                Condition:
                  StringEquals: {"iam:AWSServiceName": emr-containers.amazonaws.com}
              - Effect: Allow
                Action: [kms:CreateAlias, kms:DeleteAlias]
                Resource: !Sub arn:${AWS::Partition}:kms:${AWS::Region}:${AWS::AccountId}:alias/${AWS::StackName}/*
              - Effect: Allow
                Action:
                  - cloudwatch:PutMetricAlarm
                  - cloudwatch:DeleteAlarms
                  - cloudwatch:DescribeAlarms
                  - cloudwatch:ListTagsForResource
                  - cloudwatch:TagResource
                  - cloudwatch:UntagResource
                Resource:
                  - !Sub arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:${AWS::StackName}-pending-pods-*
                  - !Sub arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:${AWS::StackName}/*

Outputs:
  SpecsTableName:
    Description: Write one item here for each cluster.
    Value: !Ref SpecsTable
  StateTableName:
    Description: Each cluster's status and history.
    Value: !Ref StateTable
  AdoptionTag:
    Description: The tag that a cluster's owner sets to let this deployment adopt it.
    Value: !Sub spotfall:managed-by=${AWS::StackName}
  DefaultSubnetIds:
    Condition: InVpc
    Description: Where a cluster goes if its spec names no subnets.
    Value: !If [OwnNetwork, !GetAtt Network.Outputs.PrivateSubnetIds, !Join [",", !Ref SubnetIds]]
  AlarmTopicArn:
    Description: An alarm that notifies this topic wakes a pass.
    Value: !Ref AlarmTopic
  AlarmFunctionArn:
    Description: An alarm with this function as its action wakes a pass.
    Value: !GetAtt PendingPodsFunction.Arn
  DeadLetterQueueUrl:
    Description: Malformed records, and events whose handling kept failing.
    Value: !Ref EventDeadLetters
  ReconcileQueueUrl:
    Description: The command wakes a pass through it, so that a control takes effect at once.
    Value: !Ref ReconcileQueue
  ReconcileDeadLetterQueueUrl:
    Description: Wake-ups of passes that kept failing.
    Value: !Ref ReconcileDeadLetters
  ProvisionDeadLetterQueueUrl:
    Description: Wake-ups of the provisioner that kept failing.
    Value: !Ref ProvisionDeadLetters
  HealthAlarmNames:
    Description: The alarms on Spotfall's own health.
    Value: !GetAtt Monitoring.Outputs.AlarmNames
  HealthTopicArn:
    Description: The topic that the alarms notify.
    Value: !GetAtt Monitoring.Outputs.HealthTopicArn
  DashboardName:
    Description: The CloudWatch dashboard.
    Value: !GetAtt Monitoring.Outputs.DashboardName
  SelftestRoleArn:
    Description: What the experiment of `spotfall selftest` runs as. Whoever runs that needs iam:PassRole on it.
    Value: !GetAtt SelftestRole.Arn
  LogGroupName:
    Description: The logs of all the functions.
    Value: !Ref Logs
